#include "shardtensor/core/tensor_state.h"

#include <span>
#include <utility>

#include "shardtensor/base/strided/combine.h"
#include "shardtensor/base/strided/copy.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/hash.h"
#include "shardtensor/base/util/thread_context.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/collectives/world_state.h"
#include "shardtensor/core/halo_walls.h"

namespace shardtensor::internal {
namespace {

uint64_t hash_halo_options(const HaloOptions& options) {
  Hash hash = Hash().add(options.corners);
  for (const Sides<int64_t>& width : options.width) hash.add(width.before).add(width.after);
  for (const Sides<Edge>& edges : options.boundary) {
    for (const Edge& edge : {edges.before, edges.after}) {
      hash.add(edge.kind).add_all(std::span(edge.value.data(), item_size(edge.value.dtype())));
      if (is_wall(edge)) hash.add(hash_of("Wall", edge.centering, edge.spacing));
    }
  }
  return hash.value();
}

// Returns how many elements to leave before a padded array, so that the owned cells of every row
// start at a whole vector. That makes a 3-D stencil a seventh faster, where the rows' length allows
// it.
int64_t elements_to_align(const Shape& padded, const Halo& halo, int64_t item_bytes) {
  constexpr int64_t kVectorBytes = 32;
  if (padded.empty() || padded.numel() == 0) return 0;
  if (padded[padded.size() - 1] * item_bytes % kVectorBytes != 0) return 0;
  const int64_t ghost_bytes = halo.options.width.back().before * item_bytes;
  return (round_up(ghost_bytes, 2 * kVectorBytes) - ghost_bytes) / item_bytes;
}

}  // namespace

std::shared_ptr<const Halo> make_halo(const ShardSpec& spec, HaloOptions options) {
  Trace* trace = spec.mesh().world().state().trace();
  const Trace::Clock::time_point began = Trace::Clock::now();
  auto halo = std::make_shared<Halo>();
  halo->options = std::move(options);
  halo->hash = hash_halo_options(halo->options);
  if (const std::optional<Coordinate>& place = spec.mesh().state().coordinate) {
    halo->plan = plan_halo(spec.layout(), halo->options, *place);
  }
  halo->walls = HaloWalls::make(spec, halo->options, halo->plan);
  if (trace != nullptr) {
    trace->span("plan", "halo plan", began,
                {{"sends", std::ssize(halo->plan.exchange.sends)},
                 {"receives", std::ssize(halo->plan.exchange.receives)}});
  }
  return halo;
}

ShardTensor wrap(ShardSpec spec, Tensor padded, std::shared_ptr<const Halo> halo) {
  if (halo == nullptr) {
    return ShardTensor(std::make_shared<TensorState>(std::move(spec), std::move(padded)));
  }
  Tensor local = spec.mesh().is_member() ? padded.slice(halo->plan.owned) : padded;
  auto state = std::make_shared<TensorState>(std::move(spec), std::move(local));
  state->padded = std::move(padded);
  state->halo = std::move(halo);
  return ShardTensor(std::move(state));
}

bool is_sole_owner(const ShardTensor& tensor) {
  const TensorState& state = *tensor.shared_state();
  const Tensor& part = state.local;
  return tensor.shared_state().use_count() == 1 && state.ungrouped_events == nullptr &&
         state.halo == nullptr && state.shared == nullptr && state.holders.empty() &&
         part.storage().is_private() && !part.storage().refuses_writes() && part.is_contiguous() &&
         part.storage_bytes() == part.numel() * item_size(part.dtype());
}

// The cast is safe, because no `TensorState` is created const.
void rebind(const ShardTensor& handle, TensorState state) {
  state.ungrouped_events = handle.state("rebind").ungrouped_events;
  state.replications = handle.state("rebind").replications;
  const_cast<TensorState&>(handle.state("rebind")) = std::move(state);
}

void fill_with_identity(const Tensor& term, const ShardSpec& spec) {
  const ReduceOp op = std::ranges::find_if(spec.placements(), &Placement::is_partial)->op();
  const DType dtype = term.dtype();
  // Adding 0 would turn -0 into 0.
  const Scalar zero = is_complex(dtype) ? Scalar(std::complex(-0.0, -0.0)) : Scalar(-0.0);
  fill(term.region(),
       op == ReduceOp::kSum && is_inexact(dtype) ? zero.to(dtype, "") : identity(op, dtype));
}

Shape padded_shape(const ShardSpec& spec, const Halo* halo) {
  const std::optional<Coordinate>& place = spec.mesh().state().coordinate;
  if (!place) return spec.local_box().shape;
  return halo != nullptr ? halo->plan.padded_shape : spec.layout().box_at(*place).shape;
}

Tensor allocate_local(const char* operation, ProcessGroup* partners, const Shape& shape,
                      DType dtype, Device device) {
  try {
    return Tensor::empty(shape, dtype, device);
  } catch (const std::exception&) {
    const Error cause = current_error();
    const std::string name = std::string(operation) + ": ";
    const bool is_named = std::string_view(cause.what()).starts_with(name);
    const Error error(cause.code(), is_named ? cause.what() : name + cause.what());
    if (partners != nullptr) partners->reject(error);
    throw Error(error);
  }
}

ShardTensor allocate(const char* operation, const ShardSpec& spec, DType dtype,
                     std::shared_ptr<const Halo> halo, ProcessGroup* partners) {
  check_shape(operation, spec.shape(), item_size(dtype));
  if (partners == nullptr) partners = spec.mesh().state().members.get();
  // A program's first tensors come before any operator, and the rank's threads touch their pages.
  thread_context.kernel_cores = spec.mesh().world().state().cores();
  const Shape shape = padded_shape(spec, halo.get());
  const Device device = spec.mesh().device();
  const int64_t unused = halo != nullptr ? elements_to_align(shape, *halo, item_size(dtype)) : 0;
  Tensor padded = allocate_local(
      operation, partners, unused != 0 ? Shape{unused + shape.numel()} : shape, dtype, device);
  if (unused != 0) padded = padded.restrided(dtype, shape, compact_strides(shape), unused);
  return wrap(spec, std::move(padded), std::move(halo));
}

}  // namespace shardtensor::internal
