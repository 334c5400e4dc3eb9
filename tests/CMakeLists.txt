include(GoogleTest)

# One executable for each folder, so that work on one part rebuilds little.
function(moefuse_add_tests name)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  # The work is in the libraries, and optimising GoogleTest's macros doubles the build.
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE moefuse moefuse_internal GTest::gmock GTest::gtest_main)
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST)
endfunction()

foreach(folder support core numerics cuda checkpoint cli graph metal gguf)
  add_subdirectory(${folder})
endforeach()
