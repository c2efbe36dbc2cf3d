include(CMakePackageConfigHelpers)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/scalekeeper)
set(exported scalekeeper_kernels scalekeeper scalekeeper_properties)
if(SCALEKEEPER_WITH_CUDA)
  list(APPEND exported scalekeeper_cuda)
endif()
# A library that was fetched and compiled here is installed too.
foreach(fetched scalekeeper_fmt scalekeeper_highway)
  if(TARGET ${fetched})
    list(APPEND exported ${fetched})
  endif()
endforeach()

install(TARGETS ${exported} EXPORT scalekeeper)
install(DIRECTORY kernels/include/ scaler/include/ properties/include/ TYPE INCLUDE)
install(EXPORT scalekeeper NAMESPACE scalekeeper:: FILE targets.cmake DESTINATION ${package_dir})

configure_package_config_file(cmake/scalekeeperConfig.cmake.in scalekeeperConfig.cmake
                              INSTALL_DESTINATION ${package_dir})
write_basic_package_version_file(scalekeeperConfigVersion.cmake COMPATIBILITY SameMinorVersion)
install(FILES ${PROJECT_BINARY_DIR}/scalekeeperConfig.cmake
              ${PROJECT_BINARY_DIR}/scalekeeperConfigVersion.cmake DESTINATION ${package_dir})

# Everything that is installed, without the tests, examples and benchmarks.
add_custom_target(scalekeeper_installed)
add_dependencies(scalekeeper_installed ${exported})
if(TARGET scalekeeper_cli)
  install(TARGETS scalekeeper_cli)
  add_dependencies(scalekeeper_installed scalekeeper_cli)
endif()
