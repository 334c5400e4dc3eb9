include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/moefuse)

install(TARGETS moefuse EXPORT moefuse-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/moefuse TYPE INCLUDE)
install(TARGETS moefuse_cli)

# The fetched Highway has no CMake package of its own.
get_target_property(hwy_is_installed hwy::hwy IMPORTED)
if(NOT hwy_is_installed)
  install(TARGETS hwy EXPORT moefuse-targets)
endif()

install(EXPORT moefuse-targets NAMESPACE moefuse:: DESTINATION ${config_folder})
# A program written against an earlier release keeps working.
write_basic_package_version_file(moefuse-config-version.cmake COMPATIBILITY SameMajorVersion)
configure_file(cmake/moefuse-config.cmake.in moefuse-config.cmake @ONLY)
install(FILES
  ${PROJECT_BINARY_DIR}/moefuse-config.cmake ${PROJECT_BINARY_DIR}/moefuse-config-version.cmake
  DESTINATION ${config_folder})
