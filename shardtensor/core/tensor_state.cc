#include "shardtensor/core/tensor_state.h"

#include <span>
#include <utility>

#include "shardtensor/base/fail.h"
#include "shardtensor/base/hash.h"

namespace shardtensor::internal {
namespace {

uint64_t hash_of(const HaloOptions& options) {
  Hash hash = Hash().add(options.corners);
  for (const Sides<int64_t>& width : options.width) hash.add(width.before).add(width.after);
  for (const Sides<Edge>& edges : options.boundary) {
    for (const Edge& edge : {edges.before, edges.after}) {
      hash.add(edge.kind).add_all(std::span(edge.value.data(), item_size(edge.value.dtype())));
    }
  }
  return hash.value();
}

}  // namespace

std::shared_ptr<const Halo> make_halo(const ShardSpec& spec, HaloOptions options) {
  auto halo = std::make_shared<Halo>();
  halo->options = std::move(options);
  halo->hash = hash_of(halo->options);
  if (const std::optional<Coordinate>& place = spec.mesh().state().coordinate) {
    halo->plan = plan_halo(spec.layout(), halo->options, *place);
  }
  return halo;
}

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
