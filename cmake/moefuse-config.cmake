include(CMakeFindDependencyMacro)

# The library is static, so its users link to what it does. Its headers need none of these.
find_dependency(OpenMP COMPONENTS CXX)
find_dependency(Threads)
find_dependency(fmt CONFIG)
find_dependency(hwy CONFIG)
find_dependency(nlohmann_json CONFIG)

include(${CMAKE_CURRENT_LIST_DIR}/moefuse-targets.cmake)
