#include "shardtensor/nn/loss/weighting.h"

#include <algorithm>

#include "shardtensor/base/strided/element_math.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/core/align.h"
#include "shardtensor/kernels/reduce.h"
#include "shardtensor/nn/module.h"
#include "shardtensor/nn/parallel/non_members.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/elementwise/elementwise_operator.h"
#include "shardtensor/ops/reduce/wide_reductions.h"
#include "shardtensor/ops/reductions.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {
namespace {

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

}  // namespace

ShardTensor on_mesh_of(const char* name, const ShardTensor& x,
                       const std::optional<Operand>& operand) {
  if (!operand || (operand->sharded() != nullptr && !operand->sharded()->defined())) return {};
  const DeviceMesh& mesh = x.state(name).spec.mesh();
  const Tensor* plain = operand->plain();
  if (plain != nullptr && plain->defined() && mesh.is_member() && plain->device() != mesh.device())
    return on_mesh(name, plain->to(mesh.device()), mesh);
  return nn::to_mesh(on_mesh(name, *operand, mesh), mesh);
}

void check_mask(const ShardTensor& mask, const Shape& shape) {
  if (mask.defined() && (!broadcasts_to(mask.shape(), shape) || is_complex(mask.dtype())))
    throw_invalid_argument("the mask is %s, and has to be real and broadcast to %s",
                           to_string(mask), to_string(shape));
}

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

ShardTensor total_weight(const ShardTensor& weights, int64_t repeats) {
  const ShardTensor total =
      (is_inexact(weights.dtype()) ? sum_as(weights, kWide) : astype(sum(weights), kWide)) *
      repeats;
  return where(total == 0, 1, total);
}

ShardTensor weighed_loss(const Operand& loss, const Operand& weight) {
  const auto derivative = [](const GradArgs& p) { return p.g * (p.input == 0 ? p.b : p.a); };
  return ElementwiseOperator{.name = operation(),
                             .function = Function::kWeigh,
                             .saves = {kSaveB, kSaveA},
                             .derivative = derivative}({&loss, &weight});
}

}  // namespace shardtensor::internal
