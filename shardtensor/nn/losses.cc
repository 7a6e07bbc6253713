#include "shardtensor/nn/losses.h"

#include <algorithm>
#include <cmath>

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
#include "shardtensor/ops/elementwise/elementwise_operator.h"
#include "shardtensor/ops/indexing.h"
#include "shardtensor/ops/normalization/label_loss.h"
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

// Returns the least or the greatest element, or NaN if there is one. It is passed as metadata, so
// `no_communication` allows this. Ranks outside the mesh get it too, since they have to throw too.
template <ReduceOp kOp>
double extreme_on_all_ranks(const ShardTensor& x) {
  const ShardTensor values = reduced_if_partial(x);
  const MeshState& mesh = values.mesh().state();
  double extreme = 0;
  if (mesh.coordinate) {
    const Tensor own =
        fresh_totals(kOp, Shape::filled(values.ndim(), 1), values.dtype(), mesh.device);
    reduce_into(kOp, own, values.local());
    extreme = as_dtype(own, kWide).item<double>();
    if (std::ranges::any_of(values.placements(), &Placement::is_shard)) {
      for (const double other : gather_values(*mesh.cpu_members(), operation(), extreme))
        extreme = combined<kOp>(extreme, other);
    }
  }
  broadcast_to_non_members(operation(), mesh, borrow(&extreme, {}));
  return extreme;
}

// Throws if a weight is negative or NaN.
void check_weights(const char* what, const ShardTensor& weights) {
  if (!weights.defined()) return;
  if (const Kind kind = kind_of(weights.dtype()); kind != Kind::kSigned && kind != Kind::kFloat)
    return;
  if (const double least = extreme_on_all_ranks<ReduceOp::kMin>(weights); !(least >= 0))
    throw_invalid_argument("%s include %g; give weights of 0 or more", what, least);
}

void check_probabilities(const char* what, const ShardTensor& values) {
  const double least = extreme_on_all_ranks<ReduceOp::kMin>(values);
  const double greatest = extreme_on_all_ranks<ReduceOp::kMax>(values);
  if (!(least >= 0 && greatest <= 1))
    throw_invalid_argument(
        "%s include %g; give values from 0 to 1, and pass logits to "
        "binary_cross_entropy_with_logits",
        what, least >= 0 ? greatest : least);
}

// Returns what a weighted mean divides by. It stays in float64, which a half or a float32 would
// round.
ShardTensor total_weight(const ShardTensor& weights, int64_t repeats = 1) {
  const ShardTensor total =
      (is_inexact(weights.dtype()) ? sum_as(weights, kWide) : astype(sum(weights), kWide)) *
      repeats;
  return where(total == 0, 1, total);
}

// Returns the losses `terms * factors` as `dtype`, reduced as `reduce` says. The terms have their
// weights already, and undefined `factors` are 1.
ShardTensor reduced_losses(const ShardTensor& terms, const ShardTensor& factors,
                           const ShardTensor& mask, LossReduction reduce, DType dtype) {
  if (reduce == LossReduction::kNone)
    return converted_to(factors.defined() ? terms * factors : terms, dtype);
  const int64_t count = terms.shape().numel();
  const bool is_mean = reduce == LossReduction::kMean && count > 0;
  const Operand divisor = is_mean && mask.defined()
                              ? Operand(total_weight(mask, count / mask.shape().numel()))
                              : Operand(is_mean ? static_cast<double>(count) : 1.0);
  return converted_to(wide_weighted_sum(terms, factors, divisor), dtype);
}

// `wanted` is the target on the prediction's mesh, unless that is a number.
void check_target_and_mask(const ShardTensor& prediction, const Operand& target,
                           const ShardTensor& wanted, const ShardTensor& mask) {
  if (target.number() == nullptr && (!wanted.defined() || wanted.shape() != prediction.shape()))
    throw_invalid_argument("the target is %s, and has to have the prediction's shape",
                           to_string(wanted));
  check_mask(mask, prediction.shape());
  check_weights("the mask's weights", mask);
}

ShardTensor distance_loss(const char* name, bool is_squared, const ShardTensor& prediction,
                          const Operand& target, const LossOptions& options) {
  const ShardTensor mask = on_mesh_of(name, prediction, options.mask);
  const ShardTensor wanted =
      target.number() != nullptr ? ShardTensor() : on_mesh_of(name, prediction, target);
  const OperatorCall call(name, prediction);
  check_target_and_mask(prediction, target, wanted, mask);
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
  return reduced_losses(weighted, is_squared ? difference : ShardTensor(), mask, options.reduce,
                        real_dtype(dtype));
}

// Returns the loss that `of_pair` gives for each element. That gets the prediction and the target
// in one floating-point dtype of at least 32 bits, with 0 in both where the mask is 0.
ShardTensor loss_by_element(
    const char* name, const ShardTensor& given, const Operand& target, const LossOptions& options,
    absl::FunctionRef<ShardTensor(const ShardTensor&, const ShardTensor&)> of_pair) {
  return fused_if_large(given, [&] {
    const ShardTensor prediction = autocast_to_single(name, given);
    const ShardTensor mask = on_mesh_of(name, prediction, options.mask);
    const ShardTensor wanted = on_mesh_of(name, prediction, target);
    const OperatorCall call(name, prediction);
    check_target_and_mask(prediction, target, wanted, mask);
    const DType promoted = real_result_type(std::array{prediction, wanted});
    const DType dtype = target.number() == nullptr && is_inexact(wanted.dtype())
                            ? promoted
                            : inexact_dtype(prediction.dtype());
    const DType working = at_least_single(dtype);
    const ShardSpec spec = mask.defined() ? common_spec(std::array{prediction, wanted, mask})
                                          : common_spec(std::array{prediction, wanted});
    const auto aligned = [&](const ShardTensor& x) {
      return reshard_if_needed(x, spec_for(x.shape(), spec));
    };
    const ShardTensor weights = mask.defined() ? aligned(mask) : mask;
    const ShardTensor counts = mask.defined() ? weights != 0 : mask;
    const auto masked = [&](const ShardTensor& x) {
      return mask.defined() ? where(counts, x, 0) : x;
    };
    const ShardTensor values = masked(converted_to(aligned(prediction), working));
    ShardTensor losses = masked(of_pair(values, masked(converted_to(aligned(wanted), working))));
    if (mask.defined() && mask.dtype() != DType::kBool)
      losses = losses * converted_to(weights, working);
    return reduced_losses(losses, {}, weights, options.reduce, dtype);
  });
}

// Returns log(p), or log(1 - p) for the complement, with limits on its value and its slope. The
// slope goes on where the value has stopped, so that a certain mistake still has a gradient.
ShardTensor limited_log(const ShardTensor& p, bool is_of_complement) {
  constexpr double kLeastLog = -100;
  constexpr double kLeastDivisor = 1e-12;
  const auto of_log = [](const GradArgs& at) { return at.g / maximum(at.a, kLeastDivisor); };
  const auto of_log1p = [](const GradArgs& at) { return at.g / maximum(at.a + 1, kLeastDivisor); };
  const Operand logarithm = is_of_complement
                                ? smooth(operation(), Function::kLog1p, kSaveA, of_log1p)(-p)
                                : smooth(operation(), Function::kLog, kSaveA, of_log)(p);
  const Operand least = kLeastLog;
  return smooth(operation(), Function::kMaximum, 0,
                [](const GradArgs& at) { return at.g; })({&logarithm, &least});
}

// Returns the product, but 0 for a weight of 0 even if the loss is infinite.
ShardTensor weighed_loss(const Operand& loss, const Operand& weight) {
  const auto derivative = [](const GradArgs& p) { return p.g * (p.input == 0 ? p.b : p.a); };
  return ElementwiseOperator{.name = operation(),
                             .function = Function::kWeigh,
                             .saves = {kSaveB, kSaveA},
                             .derivative = derivative}({&loss, &weight});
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
  const auto reduced = [&](ShardTensor losses, const ShardTensor& weights) {
    if (options.reduce == LossReduction::kSum) losses = sum(losses);
    if (options.reduce == LossReduction::kMean)
      losses = wide_weighted_sum(losses, {}, total_weight(weights));
    return converted_to(losses, logits.dtype());
  };
  ShardTensor probabilities = operands[1];
  if (has_labels) {
    const ShardTensor labels =
        converted_to(reshard_if_needed(operands[1], per_label), DType::kInt64);
    label_weights = where(labels == options.ignore_index, 0, label_weights);
    check_labels(labels, label_weights != 0, classes);
    if (smoothing == 0) {
      const ShardTensor counted = where(label_weights != 0, labels, -1);
      if (weight.defined()) {
        const ShardTensor table = unsqueeze(converted_to(weight, dtype), 1);
        label_weights = label_weights * squeeze(embedding(maximum(counted, 0), table), -1);
      }
      // A class whose weight is 0 may have a logit of minus infinity.
      const ShardTensor losses = squeeze(label_loss(logits, unsqueeze(counted, 1)), 1);
      return reduced(weighed_loss(losses, label_weights), label_weights);
    }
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
  const ShardTensor terms = probabilities * where((probabilities != 0) | isfinite(logs), logs, 0);
  return reduced(-sum(terms, 1) * label_weights, counted);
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

ShardTensor huber_loss(const ShardTensor& prediction, const Operand& target,
                       const HuberOptions& options) {
  const auto of_pair = [&](const ShardTensor& values, const ShardTensor& wanted) {
    if (!(options.delta > 0 && std::isfinite(options.delta)))
      throw_invalid_argument("delta is %g, and has to be positive and finite", options.delta);
    const ShardTensor difference = values - wanted;
    const ShardTensor slope = clip(difference, -options.delta, options.delta);
    return slope * (difference - 0.5 * slope);
  };
  return loss_by_element("huber_loss", prediction, target, {options.mask, options.reduce}, of_pair);
}

ShardTensor binary_cross_entropy(const ShardTensor& probabilities, const Operand& target,
                                 const LossOptions& options) {
  const auto of_pair = [](const ShardTensor& p, const ShardTensor& wanted) {
    check_probabilities("the probabilities", p);
    check_probabilities("the targets", wanted);
    return (wanted - 1) * limited_log(p, /*is_of_complement=*/true) -
           wanted * limited_log(p, /*is_of_complement=*/false);
  };
  return loss_by_element("binary_cross_entropy", probabilities, target, options, of_pair);
}

ShardTensor binary_cross_entropy_with_logits(const ShardTensor& logits, const Operand& target,
                                             const BinaryLogitsOptions& options) {
  constexpr const char* kName = "binary_cross_entropy_with_logits";
  const ShardTensor pos_weight = on_mesh_of(kName, logits, options.pos_weight);
  const auto of_pair = [&](const ShardTensor& x, const ShardTensor& wanted) {
    ShardTensor of_positive = wanted;
    if (pos_weight.defined()) {
      if (!broadcasts_to(pos_weight.shape(), x.shape()) || is_complex(pos_weight.dtype()))
        throw_invalid_argument("pos_weight is %s, and has to be real and broadcast to %s",
                               to_string(pos_weight), to_string(x.shape()));
      const ShardTensor weights =
          reshard_if_needed(pos_weight, spec_for(pos_weight.shape(), x.spec()));
      check_weights("the weights of pos_weight", weights);
      of_positive = wanted * converted_to(weights, x.dtype());
    }
    // Neither term is negative, so nothing cancels.
    return weighed_loss(softplus(x), 1 - wanted) + weighed_loss(softplus(-x), of_positive);
  };
  return loss_by_element(kName, logits, target, {options.mask, options.reduce}, of_pair);
}

ShardTensor cross_entropy(const ShardTensor& logits, const Operand& target,
                          const CrossEntropyOptions& options) {
  return fused_if_large(logits, [&] {
    return composed_cross_entropy(autocast_to_single("cross_entropy", logits), target, options);
  });
}

}  // namespace shardtensor::nn
