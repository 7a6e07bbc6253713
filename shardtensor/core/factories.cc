#include "shardtensor/core/factories.h"

#include "shardtensor/base/strided/combine.h"
#include "shardtensor/core/lazy_evaluator.h"
#include "shardtensor/core/tensor_state.h"

namespace shardtensor {
namespace {

ShardTensor filled(const char* operation, const ShardSpec& spec, const Scalar& value, DType dtype,
                   const std::shared_ptr<const internal::Halo>& halo) {
  const Scalar element = value.to(dtype, operation);
  internal::LazyEvaluator* evaluator = internal::thread_context.evaluator;
  ShardTensor tensor;
  if (evaluator != nullptr && halo == nullptr) tensor = evaluator->filled(operation, spec, element);
  if (!tensor.defined()) {
    tensor = internal::allocate(operation, spec, dtype, halo);
    if (!internal::fill_if_identity(tensor)) tensor.local_with_halo().fill(element);
  }
  // Zeros have the lineage of `empty` and `from_local`, which other ranks may use in their place.
  const bool is_zero = element.to<std::complex<double>>(operation) == 0.0;
  return internal::with_lineage(std::move(tensor),
                                is_zero ? 0 : internal::hash_of("full", element));
}

ShardTensor filled_like(const char* operation, const ShardTensor& other, const Scalar& value) {
  const internal::TensorState& model = other.state(operation);
  return filled(operation, model.spec, value, other.dtype(), model.halo);
}

}  // namespace

bool internal::fill_if_identity(const ShardTensor& tensor) {
  const std::optional<Coordinate>& place = tensor.mesh().state().coordinate;
  for (int axis = 0; place && axis < place->size(); ++axis) {
    const Placement placement = tensor.placements()[axis];
    if (placement.is_partial() && (*place)[axis] != 0) {
      tensor.local().fill(identity(placement.op(), tensor.dtype()));
      return true;
    }
  }
  return false;
}

ShardTensor empty(const ShardSpec& spec, DType dtype) {
  return internal::allocate("empty", spec, dtype);
}

ShardTensor zeros(const ShardSpec& spec, DType dtype) {
  return filled("zeros", spec, 0, dtype, nullptr);
}

ShardTensor ones(const ShardSpec& spec, DType dtype) {
  return filled("ones", spec, 1, dtype, nullptr);
}

ShardTensor full(const ShardSpec& spec, const Scalar& value) {
  return full(spec, value, value.dtype());
}

ShardTensor full(const ShardSpec& spec, const Scalar& value, DType dtype) {
  return filled("full", spec, value, dtype, nullptr);
}

ShardTensor empty_like(const ShardTensor& other) {
  const internal::TensorState& model = other.state("empty_like");
  ShardTensor tensor = internal::allocate("empty_like", model.spec, other.dtype(), model.halo);
  if (model.halo == nullptr || !model.mesh().coordinate) return tensor;
  const internal::HaloPlan& plan = model.halo->plan;
  internal::for_each_shell(internal::whole(plan.padded_shape), plan.managed, [&](const Box& kept) {
    tensor.local_with_halo().slice(kept).copy_from(model.padded.slice(kept));
  });
  return tensor;
}

ShardTensor zeros_like(const ShardTensor& other) { return filled_like("zeros_like", other, 0); }

ShardTensor ones_like(const ShardTensor& other) { return filled_like("ones_like", other, 1); }

ShardTensor full_like(const ShardTensor& other, const Scalar& value) {
  return filled_like("full_like", other, value);
}

}  // namespace shardtensor
