#include "shardtensor/nn/losses.h"

#include <algorithm>

#include "shardtensor/base/strided/element_math.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/autocast.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/lazy_evaluator.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/kernels/reduce.h"
#include "shardtensor/nn/module.h"
#include "shardtensor/nn/parallel/non_members.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/ranges.h"
#include "shardtensor/ops/reduce/wide_reductions.h"
#include "shardtensor/ops/reductions.h"
#include "shardtensor/ops/shapes.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::nn {

using namespace internal;

namespace {

// Returns the operand on the mesh of `x`, or an undefined tensor if there is no operand.
ShardTensor on_mesh_of(const char* name, const ShardTensor& x,
                       const std::optional<Operand>& operand) {
  if (!operand || (operand->sharded() != nullptr && !operand->sharded()->defined())) return {};
  const DeviceMesh& mesh = x.state(name).spec.mesh();
  const Tensor* plain = operand->plain();
  if (plain != nullptr && plain->defined() && mesh.is_member() && plain->device() != mesh.device())
    return on_mesh(name, plain->to(mesh.device()), mesh);
  return to_mesh(on_mesh(name, *operand, mesh), mesh);
}

void check_mask(const ShardTensor& mask, const Shape& shape) {
  if (mask.defined() && (!broadcasts_to(mask.shape(), shape) || is_complex(mask.dtype())))
    throw_invalid_argument("the mask is %s, and has to be real and broadcast to %s",
                           to_string(mask), to_string(shape));
}

// Throws if a weight is negative or NaN. The least weight is passed as metadata, so
// `no_communication` allows this.
void check_weights(const char* what, const ShardTensor& weights) {
  if (!weights.defined()) return;
  if (const Kind kind = kind_of(weights.dtype()); kind != Kind::kSigned && kind != Kind::kFloat)
    return;
  const ShardTensor values = reshard_if_needed(weights, resolved_spec(weights));
  const MeshState& mesh = values.mesh().state();
  double least = 0;
  if (mesh.coordinate) {
    const Tensor own =
        fresh_totals(ReduceOp::kMin, Shape::filled(values.ndim(), 1), values.dtype(), mesh.device);
    reduce_into(ReduceOp::kMin, own, values.local());
    least = as_dtype(own, kWide).item<double>();
    if (std::ranges::any_of(values.placements(), &Placement::is_shard)) {
      for (const double other : gather_values(*mesh.cpu_members(), operation(), least))
        least = combined<ReduceOp::kMin>(least, other);
    }
  }
  // Ranks outside the mesh have to throw too.
  broadcast_to_non_members(operation(), mesh, borrow(&least, {}));
  if (!(least >= 0))
    throw_invalid_argument("%s include %g; give weights of 0 or more", what, least);
}

// Returns what a weighted mean divides by. It stays in float64, which a half or a float32 would
// round.
ShardTensor total_weight(const ShardTensor& weights, int64_t repeats = 1) {
  const ShardTensor total =
      (is_inexact(weights.dtype()) ? sum_as(weights, kWide) : astype(sum(weights), kWide)) *
      repeats;
  return where(total == 0, 1, total);
}

ShardTensor distance_loss(const char* name, bool is_squared, const ShardTensor& prediction,
                          const Operand& target, const LossOptions& options) {
  const ShardTensor mask = on_mesh_of(name, prediction, options.mask);
  const ShardTensor wanted =
      target.number() != nullptr ? ShardTensor() : on_mesh_of(name, prediction, target);
  const OperatorCall call(name, prediction);
  if (target.number() == nullptr && (!wanted.defined() || wanted.shape() != prediction.shape()))
    throw_invalid_argument("the target is %s, and has to have the prediction's shape",
                           to_string(wanted));
  check_mask(mask, prediction.shape());
  check_weights("the mask's weights", mask);
  const ShardTensor values = converted_to(prediction, inexact_dtype(prediction.dtype()));
  const Operand minuend = values;
  const Operand subtrahend = wanted.defined() ? Operand(wanted) : target;
  const DType dtype = result_type(std::array{&minuend, &subtrahend});
  ShardTensor difference =
      subtract(is_half(dtype) ? astype(values, DType::kFloat32) : values, subtrahend);
  if (mask.defined()) difference = where(mask != 0, difference, 0);
  if (is_squared && is_complex(difference.dtype())) {
    // The square of `abs` would have no second derivative where the difference is 0.
    LossOptions of_parts = options;
    if (mask.defined()) of_parts.mask = mask;
    return distance_loss(name, is_squared, real(difference), 0, of_parts) +
           distance_loss(name, is_squared, imag(difference), 0, of_parts);
  }
  if (!is_squared) difference = abs(difference);
  const bool has_weights = mask.defined() && mask.dtype() != DType::kBool;
  const ShardTensor weighted =
      has_weights ? difference * converted_to(mask, difference.dtype()) : difference;
  if (options.reduce == LossReduction::kNone)
    return converted_to(is_squared ? weighted * difference : weighted, real_dtype(dtype));
  const int64_t count = prediction.shape().numel();
  const bool is_mean = options.reduce == LossReduction::kMean && count > 0;
  const Operand divisor = is_mean && mask.defined()
                              ? Operand(total_weight(mask, count / mask.shape().numel()))
                              : Operand(is_mean ? static_cast<double>(count) : 1.0);
  return converted_to(wide_weighted_sum(weighted, is_squared ? difference : ShardTensor(), divisor),
                      real_dtype(dtype));
}

// Reshapes `per_class` to [classes, 1...], which broadcasts to the logits.
ShardTensor along_classes(ShardTensor per_class, const ShardTensor& logits) {
  while (per_class.ndim() < logits.ndim() - 1) per_class = unsqueeze(per_class, -1);
  return per_class;
}

void check_labels(const ShardTensor& labels, const ShardTensor& counts, int64_t classes) {
  const ShardTensor is_stray = counts & ((labels < 0) | (labels >= classes));
  const ShardTensor found = any(is_stray);
  const MeshState& mesh = labels.mesh().state();
  // This holds whether a label is out of range, and its value. Ranks outside the mesh have to throw
  // too.
  std::array<int64_t, 2> stray = {};
  if (mesh.coordinate && found.item<bool>())
    stray = {1, max(where(is_stray, labels, INT64_MIN)).item<int64_t>()};
  broadcast_to_non_members(operation(), mesh, borrow(stray.data(), {2}));
  if (stray[0] != 0)
    throw_invalid_argument("the label %d is not among the %d classes; use 0 to %d, or ignore_index",
                           stray[1], classes, classes - 1);
}

ShardTensor composed_cross_entropy(const ShardTensor& logits, const Operand& target,
                                   const CrossEntropyOptions& options) {
  constexpr const char* kName = "cross_entropy";
  const std::array operands = {logits, on_mesh_of(kName, logits, target)};
  const ShardTensor mask = on_mesh_of(kName, logits, options.mask);
  ShardTensor weight = on_mesh_of(kName, logits, options.weight);
  const OperatorCall call(kName, operands);
  if (logits.ndim() < 2 || logits.shape()[1] == 0 || kind_of(logits.dtype()) != Kind::kFloat)
    throw_invalid_argument("the logits have to be floating-point, and [batch, classes, ...]");
  const int64_t classes = logits.shape()[1];
  const Shape shape = without_dim(logits.shape(), 1);
  const bool has_labels = !is_inexact(operands[1].dtype());
  if (operands[1].shape() != (has_labels ? shape : logits.shape()) ||
      is_complex(operands[1].dtype()))
    throw_invalid_argument(
        "the target has to be integer labels of shape %s, or probabilities like the logits",
        to_string(shape));
  if (weight.defined() && weight.shape() != Shape{classes})
    throw_invalid_argument("the weight is %s, and has to have the shape [%d]", to_string(weight),
                           classes);
  const double smoothing = options.label_smoothing;
  if (!(smoothing >= 0 && smoothing <= 1))
    throw_invalid_argument("label_smoothing is %g, and has to be from 0 to 1", smoothing);
  check_mask(mask, shape);
  check_weights("the mask's weights", mask);
  check_weights("the classes' weights", weight);

  const DType dtype = at_least_single(logits.dtype());
  const ShardSpec per_label =
      SpecBuilder(resolved_spec(logits)).unshard(1, Replicate()).remove(1).spec();
  ShardTensor label_weights = full(per_label, 1, dtype);
  if (mask.defined()) label_weights = label_weights * converted_to(mask, dtype);
  ShardTensor probabilities = operands[1];
  if (has_labels) {
    const ShardTensor labels =
        converted_to(reshard_if_needed(operands[1], per_label), DType::kInt64);
    label_weights = where(labels == options.ignore_index, 0, label_weights);
    check_labels(labels, label_weights != 0, classes);
    probabilities = unsqueeze(labels, 1) ==
                    along_classes(arange(replicated_spec(logits.mesh(), {classes})), logits);
  }
  const ShardTensor counts = unsqueeze(label_weights != 0, 1);
  probabilities = where(counts, converted_to(probabilities, dtype), 0);
  if (weight.defined()) weight = along_classes(converted_to(weight, dtype), logits);
  const ShardTensor counted = has_labels && weight.defined()
                                  ? label_weights * sum(probabilities * weight, 1)
                                  : label_weights;
  if (smoothing != 0)
    probabilities = probabilities * (1 - smoothing) + smoothing / static_cast<double>(classes);
  if (weight.defined()) probabilities = probabilities * weight;

  // A class whose probability is 0 may have a logit of minus infinity.
  const ShardTensor logs = log_softmax(where(counts, converted_to(logits, dtype), 0), 1);
  ShardTensor losses =
      -sum(probabilities * where((probabilities != 0) | isfinite(logs), logs, 0), 1) *
      label_weights;
  if (options.reduce == LossReduction::kSum) losses = sum(losses);
  if (options.reduce == LossReduction::kMean)
    losses = wide_weighted_sum(losses, {}, total_weight(counted));
  return converted_to(losses, logits.dtype());
}

}  // namespace

ShardTensor mse_loss(const ShardTensor& prediction, const Operand& target,
                     const LossOptions& options) {
  return fused_if_large(prediction, [&] {
    return distance_loss("mse_loss", /*is_squared=*/true,
                         autocast_to_single("mse_loss", prediction), target, options);
  });
}

ShardTensor mae_loss(const ShardTensor& prediction, const Operand& target,
                     const LossOptions& options) {
  return fused_if_large(prediction, [&] {
    return distance_loss("mae_loss", /*is_squared=*/false,
                         autocast_to_single("mae_loss", prediction), target, options);
  });
}

ShardTensor cross_entropy(const ShardTensor& logits, const Operand& target,
                          const CrossEntropyOptions& options) {
  return fused_if_large(logits, [&] {
    return composed_cross_entropy(autocast_to_single("cross_entropy", logits), target, options);
  });
}

}  // namespace shardtensor::nn
