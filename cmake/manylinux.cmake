# Builds for glibc 2.28 with the conda-forge compiler that `make wheel` installs.
include(${CMAKE_CURRENT_LIST_DIR}/from-source.cmake)

get_filename_component(programs ${CMAKE_CURRENT_LIST_DIR}/../build-manylinux/toolchain/bin ABSOLUTE)
set(CMAKE_C_COMPILER ${programs}/${CMAKE_HOST_SYSTEM_PROCESSOR}-conda-linux-gnu-gcc)
set(CMAKE_CXX_COMPILER ${programs}/${CMAKE_HOST_SYSTEM_PROCESSOR}-conda-linux-gnu-g++)

# Those systems' libstdc++ is older than C++20. A private copy is safe, since the library meets
# Python, tvm-ffi and PyTorch only through C.
set(CMAKE_EXE_LINKER_FLAGS_INIT "-static-libstdc++ -Wl,--strip-debug")
set(CMAKE_MODULE_LINKER_FLAGS_INIT "-static-libstdc++ -Wl,--strip-debug")
