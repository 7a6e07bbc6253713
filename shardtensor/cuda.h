#pragma once

// This header lets `for_each_cell`, `map` and `stencil` run lambdas marked SHARDTENSOR_FN on CUDA
// meshes. Include it before the first such call, in a file compiled with `nvcc -std=c++20
// --extended-lambda`.

#if !defined(__CUDACC__) || !defined(__CUDACC_EXTENDED_LAMBDA__)
#error "compile a file that includes <shardtensor/cuda.h> with nvcc --extended-lambda"
#endif

#include <cuda_runtime.h>

#include <string>
#include <type_traits>

#include "shardtensor/shardtensor.h"

namespace shardtensor::internal {

template <typename Body>
__global__ void run_cells(const __grid_constant__ Body body) {
  body({int64_t{blockIdx.x} * blockDim.x + threadIdx.x,
        int64_t{blockIdx.y} * blockDim.y + threadIdx.y, blockIdx.z},
       {int64_t{gridDim.x} * blockDim.x, int64_t{gridDim.y} * blockDim.y, gridDim.z});
}

template <typename Fn>
struct GpuLauncher<Fn, std::enable_if_t<__nv_is_extended_host_device_lambda_closure_type(Fn)>>
    : std::true_type {
  template <typename Body>
  static void launch(const Geometry& geometry, const Body& body, cudaStream_t stream) {
    cudaLaunchConfig_t config = {};
    config.gridDim = dim3(geometry.grid_x, geometry.grid_y, geometry.grid_z);
    config.blockDim = dim3(geometry.block_x, geometry.block_y);
    // The library's null stream is the legacy one, whatever this file's flags make of null.
    config.stream = stream != nullptr ? stream : cudaStreamLegacy;
    const cudaError_t status = cudaLaunchKernelEx(&config, run_cells<Body>, body);
    if (status == cudaSuccess) return;
    throw Error(ErrorCode::kDevice,
                std::string("for_each_cell, map or stencil: the launch failed: ") +
                    cudaGetErrorString(status) +
                    (status == cudaErrorNoKernelImageForDevice
                         ? "; compile the calling file for this GPU (nvcc -arch)"
                         : "; shardtensor doctor --backend nccl checks the GPU and its driver"));
  }
};

}  // namespace shardtensor::internal
