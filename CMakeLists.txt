# Builds and installs the library and the command. docs/clusters.md describes the options.
#
#   cmake -S . -B out -DCMAKE_INSTALL_PREFIX=PREFIX && cmake --build out -j && cmake --install out
#
# The tests and the examples are built by Bazel. Both builds take every source file of a folder, and
# find their libraries from tools/libraries.txt.

cmake_minimum_required(VERSION 3.21...3.31)
file(STRINGS tools/bazel/version.bzl version REGEX "^VERSION = ")
string(REGEX MATCH "[0-9.]+" version "${version}")
project(shardtensor VERSION ${version} LANGUAGES CXX)

if(PROJECT_SOURCE_DIR STREQUAL PROJECT_BINARY_DIR)
  message(FATAL_ERROR "Build in a folder of its own, as in: cmake -S . -B out")
endif()
if(PROJECT_IS_TOP_LEVEL)
  set(CMAKE_INSTALL_LIBDIR lib CACHE STRING "The prefix's folder for libraries")
endif()
include(GNUInstallDirs)
include(tools/cmake/options.cmake)
include(tools/cmake/mpi.cmake)
include(tools/cmake/libraries.cmake)
include(tools/cmake/sources.cmake)
include(tools/cmake/cuda.cmake)
if(PROJECT_IS_TOP_LEVEL)
  shardtensor_refuse_misspelt_settings()
endif()
shardtensor_write_build_options()

# The library.

shardtensor_objects(shardtensor_core base collectives mesh planner shardtensor
  EXCLUDE "^shardtensor/(io|kernels/cuda)/")
set(core_libraries MPI::MPI_CXX Threads::Threads ${CMAKE_DL_LIBS} absl::str_format absl::strings)
foreach(part DLPACK FFTW GLOO HIGHWAY JSON NANOFLANN ONEDNN OPENMP XBYAK)
  list(APPEND core_libraries shardtensor_${part})
endforeach()
# OpenBLAS is loaded at its first use, so it is not linked.
target_link_libraries(shardtensor_core PUBLIC ${core_libraries} shardtensor_OPENBLAS_headers)
file(RELATIVE_PATH lib_from_bin "${CMAKE_INSTALL_FULL_BINDIR}" "${CMAKE_INSTALL_FULL_LIBDIR}")
target_compile_definitions(shardtensor_core PRIVATE SHARDTENSOR_LIB_FROM_BIN="${lib_from_bin}")
# See checked_new in out_of_memory.cc.
target_link_options(shardtensor_core INTERFACE LINKER:--wrap=_Znwm)

shardtensor_shared_library(shardtensor shardtensor_core)
target_compile_features(shardtensor PUBLIC cxx_std_20)
target_include_directories(shardtensor PUBLIC "$<BUILD_INTERFACE:${shardtensor_include}>"
  "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
# The library registers calls for exit and for MPI_Finalize, so dlclose must leave it loaded.
target_link_options(shardtensor PRIVATE LINKER:-z,nodelete)
add_library(shardtensor::shardtensor ALIAS shardtensor)

# Files and data sets are separate, so that other programs link none of the formats' libraries.

shardtensor_objects(shardtensor_formats shardtensor/io)
target_link_libraries(shardtensor_formats PUBLIC absl::str_format absl::strings ${CMAKE_DL_LIBS})
foreach(part BLOSC BZ2 HDF5 JSON LZ4 LZF NPZ ZARR)
  target_link_libraries(shardtensor_formats PUBLIC shardtensor_${part})
endforeach()
# libnetcdf is loaded at its first use, so it is not linked.
target_link_libraries(shardtensor_formats PUBLIC shardtensor_NETCDF_headers)
# A parallel HDF5 includes MPI's header.
target_link_libraries(shardtensor_formats PRIVATE $<$<BOOL:${SHARDTENSOR_WITH_HDF5}>:MPI::MPI_CXX>)

shardtensor_shared_library(shardtensor_io shardtensor_formats)
target_link_libraries(shardtensor_io PUBLIC shardtensor)
set_target_properties(shardtensor_io PROPERTIES EXPORT_NAME io)
add_library(shardtensor::io ALIAS shardtensor_io)

# The command uses the library's internals, so it links the objects themselves.

shardtensor_objects(shardtensor_tools tools/bench tools/cli tools/doctor examples/common
  examples/fits/model.cc examples/surrogate/model.cc
  EXCLUDE "^tools/bench/(models|runner|simulation)/|/(checkpoint|compile|read)_bench.cc|/(field_training|picture).cc")
target_include_directories(shardtensor_tools PRIVATE "${PROJECT_SOURCE_DIR}")
target_link_libraries(shardtensor_tools PUBLIC shardtensor_core absl::flags_parse
  shardtensor_FFTW_MPI shardtensor_NETCDF_headers)

add_executable(shardtensor_command)
target_link_libraries(shardtensor_command PRIVATE shardtensor_tools shardtensor_formats
  shardtensor_core)
target_link_options(shardtensor_command PRIVATE LINKER:--as-needed)
set_target_properties(shardtensor_command PROPERTIES OUTPUT_NAME shardtensor
  RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin" INSTALL_RPATH "${shardtensor_run_path}"
  INSTALL_RPATH_USE_LINK_PATH ON)

if(NOT PROJECT_IS_TOP_LEVEL)
  set_target_properties(shardtensor_tools shardtensor_command PROPERTIES EXCLUDE_FROM_ALL ON)
endif()
include(tools/cmake/install.cmake)
