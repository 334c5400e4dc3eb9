# Installs this build, and runs examples/ against it as an outside project would.
set(prefix ${CMAKE_CURRENT_BINARY_DIR}/prefix)

add_test(NAME Install.Library
  COMMAND ${CMAKE_COMMAND} --install ${PROJECT_BINARY_DIR} --prefix ${prefix})
add_test(NAME Install.Example
  COMMAND ${CMAKE_CTEST_COMMAND}
    --build-and-test ${PROJECT_SOURCE_DIR}/examples ${CMAKE_CURRENT_BINARY_DIR}/example
    --build-generator ${CMAKE_GENERATOR}
    --build-options -DCMAKE_PREFIX_PATH=${prefix} -DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}
                    -DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS}
    --test-command layer)

set_tests_properties(Install.Library PROPERTIES FIXTURES_SETUP installed)
# An expression to pass by makes ctest ignore the exit status.
set_tests_properties(Install.Example PROPERTIES FAIL_REGULAR_EXPRESSION "Test command failed"
  FIXTURES_REQUIRED installed PASS_REGULAR_EXPRESSION "y\\[0\\]\\[0\\] = 0\\.731")
