#include "shardtensor/kernels/cuda/kernels.h"
#include "shardtensor/kernels/portable/work_threads.h"

namespace shardtensor::internal::cuda {
namespace {

template <WorkKernel kKernel>
__global__ void __launch_bounds__(kThreadsPerBlock)
    run_work(const __grid_constant__ KernelArgs work) {
  run_work_thread<kKernel>(work, blockIdx.x, threadIdx.x);
}

}  // namespace

const void* entry_of(WorkKernel kernel) {
  return dispatch_work(kernel, [](auto chosen) {
    return reinterpret_cast<const void*>(&run_work<decltype(chosen)::value>);
  });
}

}  // namespace shardtensor::internal::cuda
