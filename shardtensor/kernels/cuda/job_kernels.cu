#include "shardtensor/kernels/cuda/kernels.h"
#include "shardtensor/kernels/portable/job_threads.h"

namespace shardtensor::internal::cuda {
namespace {

template <JobKernel kKernel>
__global__ void __launch_bounds__(kThreadsPerBlock) run_jobs(const __grid_constant__ Jobs jobs) {
  run_job_thread<kKernel>(jobs, blockIdx.x, threadIdx.x);
}

}  // namespace

const void* entry_of(JobKernel kernel) {
  return dispatch_jobs(kernel, [](auto chosen) {
    return reinterpret_cast<const void*>(&run_jobs<decltype(chosen)::value>);
  });
}

}  // namespace shardtensor::internal::cuda
