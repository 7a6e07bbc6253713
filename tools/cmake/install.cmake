# Installs the libraries, their headers, the command, and the files for CMake and pkg-config. Every
# path among them is relative, so the prefix can be moved.

include(CMakePackageConfigHelpers)

install(TARGETS shardtensor shardtensor_io EXPORT shardtensor)
if(PROJECT_IS_TOP_LEVEL)
  install(TARGETS shardtensor_command)
endif()
if(SHARDTENSOR_WITH_CUDA)
  add_dependencies(shardtensor shardtensor_cuda)
  install(TARGETS shardtensor_cuda DESTINATION "${CMAKE_INSTALL_LIBDIR}")
endif()

include("${CMAKE_CURRENT_LIST_DIR}/public_headers.cmake")
foreach(header IN LISTS public_headers)
  file(REAL_PATH "${shardtensor_include}/${header}" source)
  cmake_path(GET header PARENT_PATH folder)
  install(FILES "${source}" DESTINATION "${CMAKE_INSTALL_INCLUDEDIR}/${folder}")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${source}")
endforeach()

set(folder "${CMAKE_INSTALL_LIBDIR}/cmake/shardtensor")
install(EXPORT shardtensor NAMESPACE shardtensor:: FILE shardtensor-config.cmake
  DESTINATION "${folder}")
# A program written for one release compiles with every later one.
write_basic_package_version_file(shardtensor-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES "${PROJECT_BINARY_DIR}/shardtensor-config-version.cmake" DESTINATION "${folder}")

file(RELATIVE_PATH include_from_lib "${CMAKE_INSTALL_FULL_LIBDIR}" "${CMAKE_INSTALL_FULL_INCLUDEDIR}")
foreach(file shardtensor.pc shardtensor-io.pc)
  configure_file("tools/package/${file}.in" "${file}" @ONLY)
  install(FILES "${PROJECT_BINARY_DIR}/${file}" DESTINATION "${CMAKE_INSTALL_LIBDIR}/pkgconfig")
endforeach()
