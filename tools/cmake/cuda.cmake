# Builds the CUDA part, a library of its own that the core loads when it first needs a GPU.
#
# This calls nvcc itself, since CMake knows C++20 for CUDA only from release 3.25.2.

set(SHARDTENSOR_CUDA_ARCHS "75,80,90" CACHE STRING
  "The GPU architectures that get machine code. The last also gets PTX, for newer GPUs")

shardtensor_begin_option(CUDA)
if(NOT problem)
  find_package(CUDAToolkit 12 QUIET)
  set(hints HINTS ENV NCCL_ROOT ENV NCCL_HOME ENV CUDNN_ROOT "${CUDAToolkit_BIN_DIR}/..")
  find_path(SHARDTENSOR_NCCL_HEADERS nccl.h ${hints} PATH_SUFFIXES include)
  find_library(SHARDTENSOR_NCCL_LIBRARY nccl ${hints} PATH_SUFFIXES lib lib64)
  find_path(SHARDTENSOR_CUDNN_HEADERS cudnn.h ${hints} PATH_SUFFIXES include)
  set(missing "")
  foreach(header cublas_v2.h cufft.h cusolverDn.h nvrtc.h)
    set(header_folder NOTFOUND)
    find_path(header_folder ${header} PATHS ${CUDAToolkit_INCLUDE_DIRS} NO_CACHE NO_DEFAULT_PATH)
    if(NOT header_folder)
      set(missing ${header})
    endif()
  endforeach()
  if(NOT CUDAToolkit_FOUND)
    set(problem "the toolkit of CUDA 12 or later was not found")
  elseif(NOT SHARDTENSOR_NCCL_HEADERS OR NOT SHARDTENSOR_NCCL_LIBRARY)
    set(problem "NCCL was not found")
  elseif(missing)
    set(problem "${missing} was not found")
  else()
    execute_process(COMMAND "${CUDAToolkit_NVCC_EXECUTABLE}" -std=c++20 -E -x cu /dev/null
      RESULT_VARIABLE failed OUTPUT_QUIET ERROR_VARIABLE errors)
    if(failed)
      set(problem "nvcc fails (NVCC_CCBIN chooses its C++ compiler): ${errors}")
    endif()
  endif()
endif()
shardtensor_end_option(CUDA "${CUDAToolkit_NVCC_EXECUTABLE}")
if(NOT SHARDTENSOR_WITH_CUDA)
  return()
endif()

set(folder shardtensor/kernels/cuda)
string(REPLACE "," ";" archs "${SHARDTENSOR_CUDA_ARCHS}")
list(GET archs -1 newest)
list(TRANSFORM archs REPLACE ".+" "-gencode=arch=compute_\\0,code=sm_\\0")
set(absl_headers "$<TARGET_PROPERTY:absl::strings,INTERFACE_INCLUDE_DIRECTORIES>")
file(GLOB cuda_files CONFIGURE_DEPENDS "${PROJECT_SOURCE_DIR}/${folder}/*.cu")
set(kernels "")
foreach(file IN LISTS cuda_files)
  get_filename_component(name "${file}" NAME)
  set(object "${PROJECT_BINARY_DIR}/${name}.o")
  list(APPEND kernels "${object}")
  add_custom_command(OUTPUT "${object}"
    COMMAND "${CUDAToolkit_NVCC_EXECUTABLE}" -c "${file}"
      -o "${object}" -MD -MF "${object}.d" -std=c++20 -O2 -DNDEBUG "-I${shardtensor_include}"
      "$<$<BOOL:${absl_headers}>:-I$<JOIN:${absl_headers},;-I>>"
      --extended-lambda --expt-relaxed-constexpr --fmad=false -Xcompiler=-fPIC,-ffp-contract=off
      ${archs} -gencode=arch=compute_${newest},code=compute_${newest}
    DEPENDS "${file}" DEPFILE "${object}.d" COMMENT "Compiling ${name} with nvcc"
    COMMAND_EXPAND_LISTS VERBATIM)
endforeach()

shardtensor_objects(shardtensor_cuda_calls ${folder})
target_include_directories(shardtensor_cuda_calls SYSTEM PRIVATE ${CUDAToolkit_INCLUDE_DIRS}
  "${SHARDTENSOR_NCCL_HEADERS}")
if(SHARDTENSOR_CUDNN_HEADERS)
  target_include_directories(shardtensor_cuda_calls SYSTEM PRIVATE "${SHARDTENSOR_CUDNN_HEADERS}")
else()
  message(STATUS "shardtensor: cudnn.h was not found, so the CUDA part will not use cuDNN")
endif()

set(exports "${PROJECT_SOURCE_DIR}/${folder}/exports.map")
add_library(shardtensor_cuda MODULE ${kernels})
target_link_libraries(shardtensor_cuda PRIVATE shardtensor_cuda_calls CUDA::cudart_static
  "${SHARDTENSOR_NCCL_LIBRARY}")
# With a run path of the new kind, LD_LIBRARY_PATH can choose another NCCL.
target_link_options(shardtensor_cuda PRIVATE "LINKER:--version-script=${exports}" LINKER:-z,defs
  LINKER:--enable-new-dtags)
set_target_properties(shardtensor_cuda PROPERTIES SUFFIX ".so.${PROJECT_VERSION}"
  LINK_DEPENDS "${exports}" LIBRARY_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/lib"
  INSTALL_RPATH "${CUDAToolkit_LIBRARY_DIR}" INSTALL_RPATH_USE_LINK_PATH ON)
