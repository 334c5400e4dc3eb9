# The rest of this folder runs the built command, under pytest.
moefuse_add_tests(cli_tests same_bits_test.cpp ${PROJECT_SOURCE_DIR}/cli/extras.cpp
                  ${PROJECT_SOURCE_DIR}/cli/same_bits.cpp)
target_include_directories(cli_tests PRIVATE ${PROJECT_SOURCE_DIR})
