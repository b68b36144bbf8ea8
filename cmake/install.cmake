include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/graft)
configure_package_config_file(cmake/graft-config.cmake.in graft-config.cmake
  INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(graft-config-version.cmake COMPATIBILITY AnyNewerVersion)

install(TARGETS graft EXPORT graft-targets ARCHIVE COMPONENT library)
install(DIRECTORY include/graft TYPE INCLUDE COMPONENT library)
install(EXPORT graft-targets NAMESPACE graft:: DESTINATION ${package_dir} COMPONENT library)
install(FILES ${PROJECT_BINARY_DIR}/graft-config.cmake ${PROJECT_BINARY_DIR}/graft-config-version.cmake
  DESTINATION ${package_dir} COMPONENT library)
