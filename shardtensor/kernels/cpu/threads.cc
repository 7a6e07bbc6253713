#include "shardtensor/kernels/cpu/threads.h"

#include <omp.h>

#include <algorithm>
#include <cstdlib>

namespace shardtensor::internal {
namespace {

thread_local int kernel_cores = 1;

}  // namespace

void set_kernel_cores(int cores) { kernel_cores = cores; }

int kernel_threads() {
  static const bool is_chosen = std::getenv("OMP_NUM_THREADS") != nullptr;
  if (omp_in_parallel() != 0) return 1;
  return is_chosen ? omp_get_max_threads() : std::min(kernel_cores, omp_get_max_threads());
}

OpenMpThreads::OpenMpThreads() : hosts_count_(omp_get_max_threads()) {
  omp_set_num_threads(kernel_threads());
}

OpenMpThreads::~OpenMpThreads() { omp_set_num_threads(hosts_count_); }

void run_in_parallel(int64_t count, int64_t most_threads,
                     absl::FunctionRef<void(int64_t, int64_t)> fn) {
  const auto threads = static_cast<int>(std::min<int64_t>(most_threads, kernel_threads()));
  if (threads == 1) return fn(0, count);
#pragma omp parallel for num_threads(threads) schedule(static)
  for (int part = 0; part < threads; ++part)
    fn(count * part / threads, count * (part + 1) / threads);
}

}  // namespace shardtensor::internal
