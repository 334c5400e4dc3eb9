include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(config_folder ${CMAKE_INSTALL_LIBDIR}/cmake/moefuse)

install(TARGETS moefuse EXPORT moefuse-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY include/moefuse TYPE INCLUDE)
if(TARGET moefuse_cli)
  install(TARGETS moefuse_cli)
endif()

install(EXPORT moefuse-targets NAMESPACE moefuse:: DESTINATION ${config_folder})
write_basic_package_version_file(moefuse-config-version.cmake COMPATIBILITY SameMinorVersion)
install(FILES cmake/moefuse-config.cmake ${PROJECT_BINARY_DIR}/moefuse-config-version.cmake
  DESTINATION ${config_folder})
