#pragma once

// These functions compute one work item of each kernel that takes `StridedArgs`.

#include "shardtensor/base/gpu/threads.h"
#include "shardtensor/kernels/portable/function_math.h"
#include "shardtensor/kernels/portable/work.h"

namespace shardtensor::internal::cuda {

struct Place {
  int64_t offsets[kMostSides] = {};
};

template <typename Index>
SHARDTENSOR_FN SHARDTENSOR_INLINE Place place_by(const JointLoops& nest, Index index) {
  Place place;
  SHARDTENSOR_UNROLL(1)
  for (int depth = 0; depth < nest.count; ++depth) {
    const JointLoop& loop = nest.loops[depth];
    const Index outer = depth + 1 == nest.count ? 0 : index / static_cast<Index>(loop.extent);
    const auto position = static_cast<int64_t>(index - outer * static_cast<Index>(loop.extent));
    for (int side = 0; side < kMostSides; ++side)
      place.offsets[side] += position * loop.steps[side];
    index = outer;
  }
  return place;
}

SHARDTENSOR_FN SHARDTENSOR_INLINE Place place_of(const JointLoops& nest, int64_t index,
                                                 int64_t total) {
  return total <= INT32_MAX ? place_by(nest, static_cast<uint32_t>(index)) : place_by(nest, index);
}

template <typename T>
SHARDTENSOR_FN T load_side(const KernelArgs& work, int side, int64_t offset) {
  return load_as<T>(work.dtypes[side],
                    work.data[side] != nullptr ? work.data[side] + offset : work.values[side]);
}

template <typename T>
SHARDTENSOR_FN void apply_job(const KernelArgs& work, const Place& place) {
  T operands[kMostOperands] = {};
  for (int index = 0; index < kMostOperands; ++index) {
    if (index < arity_of(work.function))
      operands[index] = load_side<T>(work, index + 1, place.offsets[index + 1]);
  }
  T result = {};
  dispatch_function<kKindOf<T>>(work.function, [&](auto chosen) {
    constexpr Function kFunction = decltype(chosen)::value;
    result = converted<T>(evaluate<kFunction>(converted<FirstOf<kFunction, T>>(operands[0]),
                                              operands[1], operands[2]));
  });
  store_as(work.dtypes[0], work.data[0] + place.offsets[0], converted<Widest<T>>(result));
}

/// Combines the item's terms from operand 1 into operand 0, which has a widest dtype.
SHARDTENSOR_FN inline void reduce_job(const KernelArgs& work, const Place& place) {
  dispatch_widest(work.dtypes[0], [&](auto zero) {
    using Wide = decltype(zero);
    Wide total = element_at<Wide>(work.values[0], 0);
    for (int64_t term = place.offsets[2]; term < work.term_count; term += work.lanes) {
      const int64_t offset =
          place.offsets[1] + place_of(work.terms, term, work.term_count).offsets[1];
      total = combined_by(work.op, total, load_side<Wide>(work, 1, offset));
    }
    element_at<Wide>(work.data[0], place.offsets[0]) = total;
  });
}

/// Writes the running sums of operand 1 to operand 0. They start from operand 2, which has a widest
/// dtype.
SHARDTENSOR_FN inline void scan_job(const KernelArgs& work, const Place& place) {
  const JointLoop& line = work.terms.loops[0];
  dispatch_widest(work.dtypes[2], [&](auto zero) {
    using Wide = decltype(zero);
    Wide total = element_at<Wide>(work.data[2], place.offsets[2]);
    for (int64_t term = 0; term < line.extent; ++term) {
      total = combined<ReduceOp::kSum>(
          total, load_side<Wide>(work, 1, place.offsets[1] + term * line.steps[1]));
      store_as(work.dtypes[0], work.data[0] + place.offsets[0] + term * line.steps[0], total);
    }
  });
}

/// Copies from the row of operand 1 that operand 2 names.
SHARDTENSOR_FN inline void take_job(const KernelArgs& work, const Place& place) {
  const int64_t row = element_at<int64_t>(work.data[2], place.offsets[2]);
  dispatch_element(work.dtypes[0], [&](auto zero) {
    using T = decltype(zero);
    element_at<T>(work.data[0], place.offsets[0]) =
        element_at<T>(work.data[1], place.offsets[1] + row * work.terms.loops[0].steps[1]);
  });
}

/// Operand 2 names a row of operand 0 and a range of operand 3. That range lists the rows of
/// operand 1 to add to the row.
SHARDTENSOR_FN inline void add_rows_job(const KernelArgs& work, const Place& place) {
  const int64_t* group = &element_at<int64_t>(work.data[2], place.offsets[2]);
  const int64_t* rows = &element_at<int64_t>(work.data[3], 0);
  const int64_t* steps = work.terms.loops[0].steps;
  dispatch_element(work.dtypes[0], [&](auto zero) {
    using T = decltype(zero);
    T& total = element_at<T>(work.data[0], place.offsets[0] + group[0] * steps[0]);
    for (int64_t entry = group[1]; entry < group[2]; ++entry) {
      total = combined<ReduceOp::kSum>(
          total, element_at<T>(work.data[1], place.offsets[1] + rows[entry] * steps[1]));
    }
  });
}

template <WorkKernel kKernel>
SHARDTENSOR_FN void run_work_thread(const KernelArgs& work, uint32_t block, uint32_t thread) {
  const int64_t job = int64_t{block} * kThreadsPerBlock + thread;
  if (job >= work.job_count) return;
  const Place place = place_of(work.jobs, job, work.job_count);
  if constexpr (kKernel == WorkKernel::kApplySigned) apply_job<int64_t>(work, place);
  if constexpr (kKernel == WorkKernel::kApplyUnsigned) apply_job<uint64_t>(work, place);
  if constexpr (kKernel == WorkKernel::kApplyFloat32) apply_job<float>(work, place);
  if constexpr (kKernel == WorkKernel::kApplyFloat64) apply_job<double>(work, place);
  if constexpr (kKernel == WorkKernel::kApplyComplex) apply_job<Complex<double>>(work, place);
  if constexpr (kKernel == WorkKernel::kIndices) {
    element_at<int64_t>(work.data[0], place.offsets[0]) =
        element_at<int64_t>(work.values[1], 0) + place.offsets[1];
  }
  if constexpr (kKernel == WorkKernel::kReduce) reduce_job(work, place);
  if constexpr (kKernel == WorkKernel::kScan) scan_job(work, place);
  if constexpr (kKernel == WorkKernel::kTake) take_job(work, place);
  if constexpr (kKernel == WorkKernel::kAddRows) add_rows_job(work, place);
}

}  // namespace shardtensor::internal::cuda
