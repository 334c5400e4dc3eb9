cmake_minimum_required(VERSION 3.24)
project(moefuse VERSION 0.2.0 LANGUAGES CXX)

option(MOEFUSE_BUILD_TESTS "Build the C++ tests" OFF)
option(MOEFUSE_BUILD_PYTHON "Build the Python package" OFF)
option(MOEFUSE_SANITIZE "Build with ASan, UBSan and the fuzzers, which needs clang" OFF)
set(MOEFUSE_LLAMA_SOURCE "" CACHE PATH "Build the plug-in for the llama.cpp in this folder")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)

include(cmake/dependencies.cmake)

# Most of the time for a file goes to its headers, so the files of a folder are compiled as one.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)

if(MOEFUSE_SANITIZE)
  include(cmake/sanitize.cmake)
endif()

# What every target of ours compiles with. Contraction is off because a multiply and add that the
# compiler fuses in one loop and not in its remainder would make the bits depend on the batch.
add_library(moefuse_internal INTERFACE)
target_include_directories(moefuse_internal INTERFACE ${PROJECT_SOURCE_DIR}/src)
target_compile_options(moefuse_internal INTERFACE -Wall -Wextra -Werror=switch -ffp-contract=off)
target_link_libraries(moefuse_internal INTERFACE fmt::fmt ${moefuse_openmp})
if(NOT moefuse_openmp)
  target_compile_options(moefuse_internal INTERFACE -Wno-unknown-pragmas)
endif()

add_library(moefuse STATIC)
add_library(moefuse::moefuse ALIAS moefuse)
target_include_directories(moefuse PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_compile_features(moefuse PUBLIC cxx_std_20)
target_link_libraries(moefuse PRIVATE
  $<BUILD_INTERFACE:moefuse_internal> fmt::fmt ${moefuse_openmp})

add_subdirectory(src)
add_subdirectory(cli)
if(MOEFUSE_SANITIZE)
  set_target_properties(moefuse_cli PROPERTIES EXCLUDE_FROM_ALL ON)
else()
  include(cmake/install.cmake)
endif()

if(MOEFUSE_BUILD_PYTHON)
  add_subdirectory(python)
endif()

if(MOEFUSE_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()

if(MOEFUSE_LLAMA_SOURCE)
  add_subdirectory(integrations/llama.cpp)
endif()
