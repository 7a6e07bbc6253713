#pragma once

#include "shardtensor/base/gpu/table.h"
#include "shardtensor/kernels/portable/neighborhood_job.h"
#include "shardtensor/kernels/portable/resample_job.h"
#include "shardtensor/kernels/portable/search_job.h"
#include "shardtensor/kernels/portable/update_job.h"

namespace shardtensor::internal::cuda {

template <JobKernel kKernel>
SHARDTENSOR_FN void run_job_thread(const Jobs& jobs, uint32_t block, uint32_t thread) {
  const int64_t job = int64_t{block} * kThreadsPerBlock + thread;
  if (job >= jobs.count) return;
  if constexpr (kKernel == JobKernel::kResample) resample_job(jobs, job);
  if constexpr (kKernel == JobKernel::kNeighborhoods) neighborhood_job(jobs, job);
  if constexpr (kKernel == JobKernel::kUpdate) update_jobs(jobs, job, job + 1);
  if constexpr (kKernel == JobKernel::kSearch) search_job(jobs, job);
}

}  // namespace shardtensor::internal::cuda
