#include "shardtensor/ops/fft/low_modes.h"

#include <algorithm>

#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/kernels/low_modes.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/fft/composed.h"
#include "shardtensor/ops/fft/transposes.h"
#include "shardtensor/ops/shapes.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {
namespace {

// A rank's part of a line is transformed by a matrix. These limit the work for each cell, and the
// size of that matrix.
constexpr int64_t kMostSummedModes = 128;
constexpr int64_t kMostFourierMatrixEntries = 1 << 20;

// Summing the modes sends about as little as transposing does, as long as they are no more than a
// rank's cells of a line.
bool has_few_modes(const TransformPlan& plan, const ShardSpec& field) {
  return std::ranges::all_of(plan.steps, [&](const TransformStep& step) {
    const int64_t pieces = field.layout().pieces(step.dim);
    const int64_t modes = plan.low_modes[step.dim];
    const int64_t length = plan.in_space[step.dim];
    return pieces == 1 || modes <= std::min({length / pieces, kMostSummedModes,
                                             kMostFourierMatrixEntries / length});
  });
}

// Returns `spec` with the transformed dimensions whole, and with their extents in `shape`.
ShardSpec with_whole_lines(const ShardSpec& spec, const TransformPlan& plan, const Shape& shape,
                           Placement placement = Replicate()) {
  SpecBuilder builder(spec);
  for (const TransformStep& step : plan.steps)
    builder.unshard(step.dim, placement).resize(step.dim, shape[step.dim]);
  return builder.spec();
}

DType dtype_after(const TransformStep& step, DType dtype) {
  const DType complex = spectrum_dtype(dtype);
  return step.kind == TransformKind::kToReal ? real_dtype(complex) : complex;
}

// Runs all the steps on this rank's part of the `field`, or on all the modes of that part.
Tensor transformed_locally(Tensor part, const TransformPlan& plan, const ShardSpec& field) {
  const auto is_whole = [&](const TransformStep& step) {
    return field.layout().pieces(step.dim) == 1;
  };
  // The matrices come where the tensor is smallest, except that a real step has a fixed place.
  const bool is_forward = plan.steps[0].is_forward();
  std::vector<TransformStep> steps = plan.steps;
  std::ranges::stable_partition(steps, [&](const TransformStep& step) {
    return (step.is_real() || is_whole(step)) == is_forward;
  });
  const Box own = field.local_box();
  double scale = plan.scale;
  for (const TransformStep& step : steps) {
    const int64_t extent = (is_forward ? plan.low_modes : own.shape)[step.dim];
    Tensor next = Tensor::empty(with_extent(part.shape(), step.dim, extent),
                                dtype_after(step, part.dtype()), part.device());
    is_whole(step) ? transform_low_modes(step, next, part, scale)
                   : transform_parts_of_lines(step, plan.in_space[step.dim], own.offset[step.dim],
                                              next, part, scale);
    scale = 1;
    part = std::move(next);
  }
  return part;
}

ShardTensor low_modes_of_field(const ShardTensor& x, const TransformPlan& plan) {
  const ShardSpec field = resolved_spec(x);
  if (!has_few_modes(plan, field)) return transformed_by_transposes(x, plan);
  const Tensor part = reshard_if_needed(x, field).local();
  const ShardTensor terms =
      from_part(with_whole_lines(field, plan, plan.low_modes, Partial()), spectrum_dtype(x.dtype()),
                [&] { return transformed_locally(part, plan, field); });
  const ShardSpec modes = without_partial(terms.spec());
  return reshard_if_needed(
      terms, plan.goal ? placed_like(modes, plan.goal->placements(), plan.goal) : modes);
}

// The dimensions that end up whole grow only after the last transpose.
ShardTensor field_by_transposes(const ShardTensor& x, const TransformPlan& plan) {
  if (!plan.goal) return transformed_by_transposes(x, plan);
  TransformPlan first = plan;
  TransformPlan last = plan;
  const auto ends_whole = [&](const TransformStep& step) {
    return plan.goal->layout().pieces(step.dim) == 1;
  };
  std::erase_if(first.steps, ends_whole);
  std::erase_if(last.steps, std::not_fn(ends_whole));
  if (last.steps.empty() || first.steps.back().is_real()) return transformed_by_transposes(x, plan);
  last.scale = 1;
  return transformed_by_transposes(transformed_by_transposes(x, first), last);
}

ShardTensor field_of_low_modes(const ShardTensor& x, const TransformPlan& plan) {
  const ShardSpec given = resolved_spec(x);
  const ShardSpec field = placed_like(with_whole_lines(given, plan, plan.in_space),
                                      plan.goal.value_or(given).placements(), plan.goal);
  if (!has_few_modes(plan, field)) return field_by_transposes(x, plan);
  const Tensor modes = reshard_if_needed(x, with_whole_lines(field, plan, plan.low_modes)).local();
  return from_part(field, plan.result_dtype(x.dtype()),
                   [&] { return transformed_locally(modes, plan, field); });
}

// Returns a full spectrum with its highest frequencies dropped, or with zeros for higher ones.
ShardTensor resized_in_the_middle(const ShardTensor& x, int dim, int64_t extent) {
  const int64_t half = std::min(extent, x.shape()[dim]) / 2;
  ShardTensor result = zeros(SpecBuilder(x.spec()).resize(dim, extent).spec(), x.dtype());
  assign(slice(result, dim, 0, half), slice(x, dim, 0, half));
  assign(slice(result, dim, -half), slice(x, dim, -half));
  return result;
}

}  // namespace

ShardTensor transformed_with_low_modes(const ShardTensor& x, const TransformPlan& plan) {
  return plan.steps[0].is_forward() ? low_modes_of_field(x, plan) : field_of_low_modes(x, plan);
}

ShardTensor low_mode_step(const ShardTensor& x, const TransformStep& step,
                          const TransformPlan& plan, double scale) {
  const int64_t extent = (step.is_forward() ? plan.low_modes : plan.in_space)[step.dim];
  ShardTensor result = allocate(operation(), SpecBuilder(x.spec()).resize(step.dim, extent).spec(),
                                dtype_after(step, x.dtype()));
  transform_low_modes(step, result.local(), x.local(), scale);
  return result;
}

ShardTensor composed_low_mode_step(const ShardTensor& x, const TransformStep& step,
                                   const TransformPlan& plan) {
  const auto resize = step.is_real() ? resized : resized_in_the_middle;
  const int64_t length = plan.in_space[step.dim];
  if (step.is_forward())
    return resize(composed_step(x, step, length), step.dim, plan.low_modes[step.dim]);
  return composed_step(step.is_real() ? x : resize(x, step.dim, length), step, length);
}

}  // namespace shardtensor::internal
