#include "shardtensor/core/tensor_state.h"

#include <utility>

#include "shardtensor/base/fail.h"

namespace shardtensor::internal {

ShardTensor wrap(ShardSpec spec, Tensor local) {
  return ShardTensor(
      std::make_shared<const TensorState>(TensorState{std::move(spec), std::move(local), {}, {}}));
}

Tensor allocate_local(const char* operation, const MeshState& mesh, const Shape& shape, DType dtype,
                      bool is_among_members) {
  try {
    return Tensor::empty(shape, dtype);
  } catch (const Error& cause) {
    const Error error(cause.code(), absl::StrFormat("%s: %s", operation, cause.what()));
    if (!is_among_members) mesh.everyone->abort(error);
    mesh.reject(error);
  }
}

ShardTensor allocate(const char* operation, const ShardSpec& spec, DType dtype,
                     std::shared_ptr<const Halo> halo) {
  check_shape(operation, spec.shape(), item_size(dtype));
  const MeshState& mesh = spec.mesh().state();
  const bool is_padded = halo != nullptr && mesh.coordinate.has_value();
  Tensor padded = allocate_local(
      operation, mesh, is_padded ? halo->plan.padded_shape : spec.local_box().shape, dtype);
  if (halo == nullptr) return wrap(spec, std::move(padded));
  Tensor local = is_padded ? padded.slice(halo->plan.owned) : padded;
  return ShardTensor(std::make_shared<const TensorState>(
      TensorState{spec, std::move(local), std::move(padded), std::move(halo)}));
}

}  // namespace shardtensor::internal
