#include <algorithm>
#include <array>
#include <cmath>
#include <functional>
#include <vector>

#include "shardtensor/base/strided/loop_nest.h"
#include "shardtensor/base/util/avx2.h"
#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/cpu/threads.h"
#include "shardtensor/kernels/portable/coefficient.h"

namespace shardtensor::internal::cpu {
namespace {

constexpr int64_t kDeviationLanes = 16;
// This limit bounds the rounding error of a sum, and lets threads share a long row.
constexpr int64_t kLongestRun = 1 << 15;

struct Run {
  template <typename T>
  T* operand(int which, int64_t row = 0) const {
    return reinterpret_cast<T*>(operands[which] + row * row_steps[which]);
  }

  int64_t rows;
  int64_t length;
  std::array<std::byte*, kMaxLoopOperands> operands;
  const int64_t* row_steps;
};

// This class cuts the innermost loop into runs. Along a run, the first `dense` operands advance by
// one element and the others stay in place. A run has several rows if those are short, and the
// others stay in place from row to row too.
class Runs {
 public:
  Runs(const std::array<Tensor, kMaxLoopOperands>& tensors, int dense) {
    std::array<Region, kMaxLoopOperands> operands;
    const DType dtype = tensors[0].dtype();
    for (int operand = 0; operand < kMaxLoopOperands; ++operand) {
      operands[operand] = expanded(tensors[operand].region(), tensors[0].shape());
      origins_[operand] = operands[operand].data;
    }
    nest_ = loop_nest(operands, 0);
    if (nest_.count == 0 || nest_.loops[0].extent < kDeviationLanes ||
        (dtype != DType::kFloat32 && dtype != DType::kFloat64))
      return;
    for (int operand = 0; operand < kMaxLoopOperands; ++operand) {
      if (nest_.loops[0].steps[operand] != (operand < dense ? item_size(dtype) : 0) ||
          (operand < dense && tensors[operand].dtype() != dtype))
        return;
    }
    if (nest_.count == 1) nest_.loops[nest_.count++] = {1, {}};
    const Loop<>& rows = nest_.loops[1];
    if (std::all_of(rows.steps + dense, std::end(rows.steps), std::logical_not()))
      rows_per_run_ = std::max<int64_t>(kLongestRun / nest_.loops[0].extent, 1);
    count_ = tensors[0].numel() / nest_.loops[0].extent / rows.extent *
             ceil_div(nest_.loops[0].extent, kLongestRun) * ceil_div(rows.extent, rows_per_run_);
  }

  // Returns the number of runs, or 0 if the tensors do not have that layout.
  int64_t count() const { return count_; }

  Run at(int64_t index) const {
    Run run = {rows_per_run_, kLongestRun, origins_, nest_.loops[1].steps};
    for (int depth = 0; depth < nest_.count; ++depth) {
      const Loop<>& loop = nest_.loops[depth];
      int64_t one = 1;
      int64_t& length = depth == 0 ? run.length : (depth == 1 ? run.rows : one);
      const int64_t pieces = ceil_div(loop.extent, length);
      const int64_t position = std::exchange(index, index / pieces) % pieces * length;
      length = std::min(length, loop.extent - position);
      for (int operand = 0; operand < kMaxLoopOperands; ++operand)
        run.operands[operand] += position * loop.steps[operand];
    }
    return run;
  }

 private:
  LoopNest<> nest_;
  std::array<std::byte*, kMaxLoopOperands> origins_ = {};
  int64_t rows_per_run_ = 1;
  int64_t count_ = 0;
};

template <typename T, bool kIsWeighted>
double sum_as(const Run& run, double center) {
  const int64_t body = run.length / kDeviationLanes * kDeviationLanes;
  double totals[kDeviationLanes] = {};
  double total = 0;
  for (int64_t row = 0; row < run.rows; ++row) {
    const T* values = run.operand<T>(0, row);
    const T* weights = run.operand<T>(1, row);
    const auto term = [=](int64_t i) {
      return (values[i] - center) * (kIsWeighted ? weights[i] : values[i] - center);
    };
    for (int64_t done = 0; done < body; done += kDeviationLanes) {
#pragma omp simd
      for (int64_t lane = 0; lane < kDeviationLanes; ++lane) totals[lane] += term(done + lane);
    }
    double tail = 0;
    for (int64_t i = body; i < run.length; ++i) tail += term(i);
    total += tail;
  }
  for (const double part : totals) total += part;
  return total;
}

SHARDTENSOR_ALSO_IN_AVX2 double sum_of(const Run& run, double center, DType dtype,
                                       bool is_weighted) {
  if (dtype == DType::kFloat32)
    return is_weighted ? sum_as<float, true>(run, center) : sum_as<float, false>(run, center);
  return is_weighted ? sum_as<double, true>(run, center) : sum_as<double, false>(run, center);
}

template <typename T, bool kHasExtra>
void map_as(const Run& run, int64_t coefficient_step) {
  std::array<T, kCoefficients> of;
  for (int which = 0; which < kCoefficients; ++which)
    of[which] = run.operand<T>(3)[which * coefficient_step];
  for (int64_t row = 0; row < run.rows; ++row) {
    const T* values = run.operand<T>(0, row);
    const T* extra = run.operand<T>(1, row);
    T* out = run.operand<T>(2, row);
#pragma omp simd
    for (int64_t i = 0; i < run.length; ++i) {
      const T term = ((values[i] - of[kCenter]) * of[kScale] - of[kResidual]) * of[kSlope];
      out[i] = (kHasExtra ? term + extra[i] * of[kExtraFactor] : term) + of[kOffset];
    }
  }
}

SHARDTENSOR_ALSO_IN_AVX2 void map_run(const Run& run, DType dtype, bool has_extra, int64_t step) {
  if (dtype == DType::kFloat32)
    return has_extra ? map_as<float, true>(run, step) : map_as<float, false>(run, step);
  has_extra ? map_as<double, true>(run, step) : map_as<double, false>(run, step);
}

SHARDTENSOR_ALSO_IN_AVX2 int64_t count_below(std::span<const double> values, double bound) {
  int64_t count = 0;
  for (const double value : values) count += int64_t{std::abs(value) < bound} - int64_t{value == 0};
  return count;
}

}  // namespace

bool has_values_below(std::span<const double> values, double bound) {
  return count_below(values, bound) != 0;
}

bool sum_deviations(const Tensor& totals, const Tensor& values, const Tensor& center,
                    const Tensor& weights) {
  const Runs runs(
      {values, weights.defined() ? weights : values, center.defined() ? center : totals, totals},
      2);
  std::vector<double> sums(runs.count());
  parallel_for(runs.count(), values.numel(), [&](int64_t begin, int64_t end) {
    for (; begin < end; ++begin) {
      const Run run = runs.at(begin);
      sums[begin] = sum_of(run, center.defined() ? *run.operand<double>(2) : 0, values.dtype(),
                           weights.defined());
    }
  });
  for (int64_t index = 0; index < runs.count(); ++index)
    *runs.at(index).operand<double>(3) += sums[index];
  return runs.count() != 0;
}

bool map_deviations(const Tensor& out, const Tensor& values, const Tensor& coefficients,
                    const Tensor& extra) {
  if (coefficients.dtype() != values.dtype()) return false;
  const Runs runs({values, extra.defined() ? extra : values, out, coefficients.select(0, 0)}, 3);
  parallel_for(runs.count(), values.numel(), [&](int64_t begin, int64_t end) {
    for (; begin < end; ++begin)
      map_run(runs.at(begin), values.dtype(), extra.defined(), coefficients.strides()[0]);
  });
  return runs.count() != 0;
}

}  // namespace shardtensor::internal::cpu
