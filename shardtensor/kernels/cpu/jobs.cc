#include "shardtensor/kernels/cpu/avx2.h"
#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/cpu/threads.h"
#include "shardtensor/kernels/portable/neighborhood_job.h"
#include "shardtensor/kernels/portable/resample_job.h"
#include "shardtensor/kernels/portable/update_job.h"

namespace shardtensor::internal::cpu {
namespace {

constexpr int kWidth = 16;

// `jobs` is a copy, which the compiler knows that no store changes. A row is one result of all the
// lines that have the same outer index.
template <typename T, Resampling::Mode kMode>
void resample_rows(const Jobs jobs, int64_t begin, int64_t end) {
  const int64_t results = jobs.resampling.results;
  const int64_t width = jobs.resampling.inner;
  for (int64_t row = begin; row < end;) {
    const int64_t outer = row / results;
    if (width == 1 && row == outer * results && row + kWidth * results <= end) {
      for (int64_t index = 0; index < results; ++index)
        resample_lines<T, kMode, kWidth, /*kIsLast=*/true>(jobs, outer, index, 0);
      row += kWidth * results;
      continue;
    }
    for (int64_t index = row - outer * results; index < results && row < end; ++index, ++row) {
      int64_t inner = 0;
      for (; inner + kWidth <= width; inner += kWidth)
        resample_lines<T, kMode, kWidth>(jobs, outer, index, inner);
      for (; inner < width; ++inner) resample_lines<T, kMode, 1>(jobs, outer, index, inner);
    }
  }
}

SHARDTENSOR_ALSO_IN_AVX2 void resample_range(const Jobs& jobs, int64_t begin, int64_t end) {
  dispatch_resampling(jobs, [&](auto zero, auto mode) {
    resample_rows<decltype(zero), decltype(mode)::value>(jobs, begin, end);
  });
}

SHARDTENSOR_ALSO_IN_AVX2 void attend_in_range(const Jobs& jobs, int64_t begin, int64_t end) {
  for (int64_t job = begin; job < end; ++job) neighborhood_job(jobs, job);
}

SHARDTENSOR_ALSO_IN_AVX2 void update_range(const Jobs& jobs, int64_t begin, int64_t end) {
  update_jobs(jobs, begin, end);
}

}  // namespace

void update(const Jobs& jobs) {
  parallel_for(jobs.count, jobs.count,
               [&](int64_t begin, int64_t end) { update_range(jobs, begin, end); });
}

void resample(const Jobs& jobs) {
  parallel_for(jobs.count / jobs.resampling.inner, jobs.count,
               [&](int64_t begin, int64_t end) { resample_range(jobs, begin, end); });
}

void attend_to_neighbors(const Jobs& jobs) {
  const Neighborhoods& all = jobs.neighborhoods;
  const int64_t neighbors = all.lines[0].kernel * all.lines[1].kernel * all.lines[2].kernel;
  parallel_for(jobs.count, jobs.count * neighbors * all.width,
               [&](int64_t begin, int64_t end) { attend_in_range(jobs, begin, end); });
}

}  // namespace shardtensor::internal::cpu
