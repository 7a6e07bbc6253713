#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/cpu/threads.h"
#include "shardtensor/kernels/portable/neighborhood_job.h"
#include "shardtensor/kernels/portable/resample_job.h"

namespace shardtensor::internal::cpu {
namespace {

// `jobs` is a copy, which the compiler knows that no store changes.
template <typename T, Resampling::Mode kMode>
void resample_rows(const Jobs jobs, int64_t begin, int64_t end) {
  constexpr int kWidth = 16;
  const int64_t results = jobs.resampling.results;
  const int64_t width = jobs.resampling.inner;
  for (int64_t outer = begin / results; outer * results < end; ++outer) {
    const int64_t first = std::max<int64_t>(begin - outer * results, 0);
    const int64_t last = std::min(end - outer * results, results);
    for (int64_t index = first; width == 1 && index < last; ++index)
      resample_lines<T, kMode, 1>(jobs, outer, index, 0);
    for (int64_t index = first; width > 1 && index < last; ++index) {
      int64_t inner = 0;
      for (; inner + kWidth <= width; inner += kWidth)
        resample_lines<T, kMode, kWidth>(jobs, outer, index, inner);
      for (; inner < width; ++inner) resample_lines<T, kMode, 1>(jobs, outer, index, inner);
    }
  }
}

}  // namespace

void resample(const Jobs& jobs) {
  parallel_for(jobs.count / jobs.resampling.inner, jobs.count, [&](int64_t begin, int64_t end) {
    dispatch_resampling(jobs, [&](auto zero, auto mode) {
      resample_rows<decltype(zero), decltype(mode)::value>(jobs, begin, end);
    });
  });
}

void attend_to_neighbors(const Jobs& jobs) {
  const Neighborhoods& all = jobs.neighborhoods;
  const int64_t neighbors = all.lines[0].kernel * all.lines[1].kernel * all.lines[2].kernel;
  parallel_for(jobs.count, jobs.count * neighbors * all.width, [&](int64_t begin, int64_t end) {
    for (int64_t job = begin; job < end; ++job) neighborhood_job(jobs, job);
  });
}

}  // namespace shardtensor::internal::cpu
