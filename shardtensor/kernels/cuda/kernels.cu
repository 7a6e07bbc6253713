#include "shardtensor/base/gpu/threads.h"
#include "shardtensor/kernels/cuda/kernels.h"

namespace shardtensor::internal::cuda {
namespace {

// As a grid constant, the table is read where it is instead of being copied for each thread.
template <Kernel kKernel>
__global__ void __launch_bounds__(kThreadsPerBlock) run_table(const __grid_constant__ Table table) {
  run_thread<kKernel>(table, blockIdx.x, threadIdx.x);
}

}  // namespace

const void* entry_of(Kernel kernel) {
  return dispatch_kernel(kernel, [](auto chosen) {
    return reinterpret_cast<const void*>(&run_table<decltype(chosen)::value>);
  });
}

}  // namespace shardtensor::internal::cuda
