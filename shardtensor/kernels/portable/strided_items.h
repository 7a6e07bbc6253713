#pragma once

// These functions compute one work item of each kernel that takes `StridedArgs`.

#include "shardtensor/base/gpu/task_threads.h"
#include "shardtensor/kernels/portable/function_math.h"
#include "shardtensor/kernels/portable/strided_args.h"

namespace shardtensor::internal::cuda {

template <typename T>
SHARDTENSOR_FN T load_operand(const StridedArgs& args, int operand, int64_t offset) {
  return load_as<T>(args.dtypes[operand], args.data[operand] != nullptr
                                              ? args.data[operand] + offset
                                              : args.values[operand]);
}

template <typename T>
SHARDTENSOR_FN void apply_item(const StridedArgs& args, const Position<>& position) {
  T operands[kMostOperands] = {};
  for (int index = 0; index < kMostOperands; ++index) {
    if (index < arity_of(args.function))
      operands[index] = load_operand<T>(args, index + 1, position.offsets[index + 1]);
  }
  T result = {};
  dispatch_function<kKindOf<T>>(args.function, [&](auto chosen) {
    constexpr Function kFunction = decltype(chosen)::value;
    result = converted<T>(evaluate<kFunction>(converted<FirstOf<kFunction, T>>(operands[0]),
                                              operands[1], operands[2]));
  });
  store_as(args.dtypes[0], args.data[0] + position.offsets[0], converted<Widest<T>>(result));
}

/// Combines the item's terms from operand 1 into operand 0, which has a widest dtype.
SHARDTENSOR_FN inline void reduce_item(const StridedArgs& args, const Position<>& position) {
  dispatch_widest(args.dtypes[0], [&](auto zero) {
    using Wide = decltype(zero);
    Wide total = element_at<Wide>(args.values[0], 0);
    for (int64_t term = position.offsets[2]; term < args.term_count; term += args.lanes) {
      const int64_t offset =
          position.offsets[1] +
          position_of(args.terms.loops, args.terms.count, term, args.term_count).offsets[1];
      total = combined_by(args.op, total, load_operand<Wide>(args, 1, offset));
    }
    element_at<Wide>(args.data[0], position.offsets[0]) = total;
  });
}

/// Writes the running sums of operand 1 to operand 0. They start from operand 2, which has a widest
/// dtype.
SHARDTENSOR_FN inline void scan_item(const StridedArgs& args, const Position<>& position) {
  const Loop<>& line = args.terms.loops[0];
  dispatch_widest(args.dtypes[2], [&](auto zero) {
    using Wide = decltype(zero);
    Wide total = element_at<Wide>(args.data[2], position.offsets[2]);
    for (int64_t term = 0; term < line.extent; ++term) {
      total = combined<ReduceOp::kSum>(
          total, load_operand<Wide>(args, 1, position.offsets[1] + term * line.steps[1]));
      store_as(args.dtypes[0], args.data[0] + position.offsets[0] + term * line.steps[0], total);
    }
  });
}

/// Operand 2 names a row of operand 0, and then the row of operand 1 to copy to it.
SHARDTENSOR_FN inline void take_item(const StridedArgs& args, const Position<>& position) {
  const int64_t* pair = &element_at<int64_t>(args.data[2], position.offsets[2]);
  const int64_t* steps = args.terms.loops[0].steps;
  dispatch_element(args.dtypes[0], [&](auto zero) {
    using T = decltype(zero);
    element_at<T>(args.data[0], position.offsets[0] + pair[0] * steps[0]) =
        element_at<T>(args.data[1], position.offsets[1] + pair[1] * steps[1]);
  });
}

/// Operand 2 names a row of operand 0 and a range of operand 3. That range lists the rows of
/// operand 1 to combine with the row.
SHARDTENSOR_FN inline void add_rows_item(const StridedArgs& args, const Position<>& position) {
  const int64_t* group = &element_at<int64_t>(args.data[2], position.offsets[2]);
  const int64_t* rows = &element_at<int64_t>(args.data[3], 0);
  const int64_t* steps = args.terms.loops[0].steps;
  dispatch_element(args.dtypes[0], [&](auto zero) {
    using T = decltype(zero);
    T& total = element_at<T>(args.data[0], position.offsets[0] + group[0] * steps[0]);
    for (int64_t entry = group[1]; entry < group[2]; ++entry) {
      total =
          combined_by(args.op, total,
                      element_at<T>(args.data[1], position.offsets[1] + rows[entry] * steps[1]));
    }
  });
}

template <Kernel kKernel>
SHARDTENSOR_FN void run_item(const StridedArgs& args, int64_t item) {
  const Position<> position =
      position_of(args.items.loops, args.items.count, item, args.item_count);
  if constexpr (kKernel == Kernel::kApplySigned) apply_item<int64_t>(args, position);
  if constexpr (kKernel == Kernel::kApplyUnsigned) apply_item<uint64_t>(args, position);
  if constexpr (kKernel == Kernel::kApplyFloat32) apply_item<float>(args, position);
  if constexpr (kKernel == Kernel::kApplyFloat64) apply_item<double>(args, position);
  if constexpr (kKernel == Kernel::kApplyComplex) apply_item<Complex<double>>(args, position);
  if constexpr (kKernel == Kernel::kIndices) {
    element_at<int64_t>(args.data[0], position.offsets[0]) =
        element_at<int64_t>(args.values[1], 0) + position.offsets[1];
  }
  if constexpr (kKernel == Kernel::kReduce) reduce_item(args, position);
  if constexpr (kKernel == Kernel::kScan) scan_item(args, position);
  if constexpr (kKernel == Kernel::kTake) take_item(args, position);
  if constexpr (kKernel == Kernel::kAddRows) add_rows_item(args, position);
}

}  // namespace shardtensor::internal::cuda
