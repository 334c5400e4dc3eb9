# Cross-compiles for Apple silicon with zig, which has macOS's C headers and LLVM's C++ library.
include(${CMAKE_CURRENT_LIST_DIR}/from-source.cmake)

set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(zig $ENV{ZIG} CACHE FILEPATH "The zig program")
set(CMAKE_C_COMPILER ${zig} cc -target aarch64-macos)
set(CMAKE_CXX_COMPILER ${zig} c++ -target aarch64-macos)
foreach(language C CXX)
  set(CMAKE_${language}_ARCHIVE_CREATE "${zig} ar --format=darwin qcs <TARGET> <OBJECTS>")
  set(CMAKE_${language}_ARCHIVE_FINISH "")
endforeach()
# CMake insists on it, though nothing is installed.
set(CMAKE_INSTALL_NAME_TOOL /bin/false)

# As with Apple's compiler.
set(CMAKE_DISABLE_FIND_PACKAGE_OpenMP ON)
# The result never runs, so it is neither optimised nor, as zig's default is, instrumented. Not even
# CMake's probes are linked, for which zig would first build its C++ library.
set(CMAKE_C_FLAGS_INIT "-c -O0 -g0 -fno-sanitize=undefined")
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
# fmt 9 would warn in every file.
set(CMAKE_CXX_FLAGS_INIT "${CMAKE_C_FLAGS_INIT} -Wno-deprecated-literal-operator")
