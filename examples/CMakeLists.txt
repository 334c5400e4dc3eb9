# A project of its own, built against an installed moefuse.
cmake_minimum_required(VERSION 3.24)
project(moefuse_example LANGUAGES CXX)

find_package(moefuse 0.1 REQUIRED)

add_executable(layer layer.cpp)
target_link_libraries(layer PRIVATE moefuse::moefuse)
