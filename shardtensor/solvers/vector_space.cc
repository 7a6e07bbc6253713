#include "shardtensor/solvers/vector_space.h"

#include <limits>

#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/halo_options_check.h"
#include "shardtensor/core/spec_builder.h"

namespace shardtensor::internal {

VectorSpace::VectorSpace(const ShardTensor& model, uint64_t lineage)
    : reduction_(without_partial(model.spec()), {}, /*keepdims=*/false),
      dtype_(model.dtype()),
      lineage_(lineage) {
  const std::shared_ptr<const Halo>& halo = model.shared_state()->halo;
  if (halo == nullptr) return;
  halo_ = make_halo(
      spec(), checked_halo_options(operation(), without_constants(halo->options), spec(), dtype_));
}

double VectorSpace::epsilon() const {
  return real_dtype(dtype_) == DType::kFloat32 ? std::numeric_limits<float>::epsilon()
                                               : std::numeric_limits<double>::epsilon();
}

ShardTensor VectorSpace::make() const {
  return with_lineage(allocate(operation(), spec(), dtype_), lineage_);
}

ShardTensor VectorSpace::make_argument() const {
  ShardTensor vector = with_lineage(allocate(operation(), spec(), dtype_, halo_), lineage_);
  if (halo_ == nullptr || !spec().mesh().is_member()) return vector;
  // No exchange sets the ghost cells beyond a `Keep()` edge.
  for_each_shell(whole(halo_->plan.padded_shape), halo_->plan.managed,
                 [&](const Box& kept) { vector.local_with_halo().slice(kept).fill(0); });
  return vector;
}

ShardTensor VectorSpace::make_like(const ShardTensor& model) const {
  return has_halo() ? with_lineage(empty_like(detached(model)), lineage_) : make();
}

ShardTensor VectorSpace::conformed(const ShardTensor& x) const {
  const TensorState& state = *x.shared_state();
  const bool has_graph = state.grad_edge.node != nullptr || state.view_of != nullptr;
  return converted_to(reshard_if_needed(has_graph ? detached(x) : x, spec()), dtype_);
}

}  // namespace shardtensor::internal
