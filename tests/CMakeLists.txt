include(GoogleTest)

# One executable for each folder, so that work on one part rebuilds little.
function(moefuse_add_tests name)
  add_executable(${name} ${ARGN})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  # The work is in the libraries, and optimising GoogleTest's macros doubles the build.
  target_compile_options(${name} PRIVATE -O0)
  target_link_libraries(${name} PRIVATE moefuse moefuse_internal GTest::gmock GTest::gtest_main)
  if(MOEFUSE_SANITIZE)
    # In one process, since each takes a while to start and to look for leaks.
    add_test(NAME ${name} COMMAND ${name})
  else()
    gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST)
  endif()
endfunction()

foreach(folder support core numerics cuda distributed checkpoint cli graph metal gguf)
  # These spend their time in compilers and drivers, which the sanitisers cannot see into.
  if(NOT (MOEFUSE_SANITIZE AND folder MATCHES "^(cuda|metal)$"))
    add_subdirectory(${folder})
  endif()
endforeach()

add_subdirectory(fuzz)
if(NOT MOEFUSE_SANITIZE)
  add_subdirectory(install)
  add_subdirectory(races)
endif()
