# An installed library is taken first. The pinned releases are Debian 12's, which CI tests.
include(FetchContent)

# Apple's clang comes without OpenMP. The CPU back end then runs on one thread.
find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  set(moefuse_openmp OpenMP::OpenMP_CXX)
elseif(MOEFUSE_BUILD_TESTS)
  message(FATAL_ERROR "The tests vary the thread count, so they need OpenMP")
else()
  message(WARNING "OpenMP was not found: the CPU back end will use one thread")
endif()
find_package(Threads REQUIRED)

function(moefuse_declare package oldest repository tag)
  FetchContent_Declare(${package}
    GIT_REPOSITORY https://github.com/${repository}.git GIT_TAG ${tag} GIT_SHALLOW ON
    FIND_PACKAGE_ARGS ${oldest} CONFIG)
endfunction()

moefuse_declare(fmt 9 fmtlib/fmt 9.1.0)
moefuse_declare(hwy 1.0.3 google/highway 1.0.3)
moefuse_declare(nlohmann_json 3.10 nlohmann/json v3.11.2)
moefuse_declare(CLI11 2.1 CLIUtils/CLI11 v2.1.2)
moefuse_declare(GTest 1.11 google/googletest release-1.12.1)

# For fetched projects. Those that the static library links to are installed along with it.
set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
set(CMAKE_POLICY_VERSION_MINIMUM 3.5)
set(FMT_INSTALL ON)
set(JSON_Install ON)
set(INSTALL_GTEST OFF)
foreach(part CONTRIB EXAMPLES INSTALL TESTS)
  set(HWY_ENABLE_${part} OFF CACHE BOOL "")
endforeach()

FetchContent_MakeAvailable(fmt hwy nlohmann_json CLI11)
if(NOT TARGET hwy::hwy)
  add_library(hwy::hwy ALIAS hwy)
endif()
if(MOEFUSE_BUILD_TESTS)
  FetchContent_MakeAvailable(GTest)
endif()
