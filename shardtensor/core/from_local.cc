#include "shardtensor/core/from_local.h"

#include <algorithm>
#include <utility>

#include "shardtensor/base/strided/checksum.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/collectives/trace/traced_call.h"
#include "shardtensor/core/gathered_local_info.h"
#include "shardtensor/core/halo_options_check.h"
#include "shardtensor/core/tensor_state.h"

namespace shardtensor {
namespace internal {
namespace {

constexpr const char* kFromLocal = "from_local";

void check_alike(const GatheredLocalInfo& infos, const MeshTopology& topology) {
  const int first_rank = topology.rank_at(0);
  const GatheredLocalInfo::Answer& first = infos.of(first_rank);
  for (const int rank : topology.ranks()) {
    const GatheredLocalInfo::Answer& answer = infos.of(rank);
    if (!answer.is_defined) {
      fail_argument(
          "from_local: the tensor of rank %d is undefined; a rank with no data passes an "
          "empty one, with the others' dtype and remaining extents",
          rank);
    }
    infos.require_mesh_device(kFromLocal, rank);
    if (answer.dtype != first.dtype || answer.shape.size() != first.shape.size()) {
      fail_argument(
          "from_local: rank %d has %s %s and rank %d has %s %s; pass the same dtype and "
          "number of dimensions on every rank",
          first_rank, to_string(first.dtype), to_string(first.shape), rank, to_string(answer.dtype),
          to_string(answer.shape));
    }
  }
}

Layout infer_layout(const GatheredLocalInfo& infos, const MeshTopology& topology,
                    std::vector<Placement> placements) {
  const int ndim = infos.of(topology.rank_at(0)).shape.size();
  // The arrangement of pieces does not depend on their lengths.
  const Layout grid(kFromLocal, topology, Shape::filled(ndim, 0), std::move(placements));
  const auto first_holder = [&](int dim, int64_t piece) {
    Coordinate place = Shape::filled(topology.axes(), 0);
    grid.move_to_piece(dim, piece, place);
    return topology.rank_at(place);
  };

  Shape shape = grid.shape();
  std::vector<std::vector<int64_t>> lengths(ndim);
  for (int dim = 0; dim < ndim; ++dim) {
    for (int64_t piece = 0; piece < grid.pieces(dim); ++piece) {
      lengths[dim].push_back(infos.of(first_holder(dim, piece)).shape[dim]);
      if (__builtin_add_overflow(shape[dim], lengths[dim].back(), &shape[dim])) {
        fail_argument("from_local: dimension %d overflows 64 bits; use smaller shapes", dim);
      }
    }
  }

  for (int index = 0; index < topology.size(); ++index) {
    const int rank = topology.rank_at(index);
    for (int dim = 0; dim < ndim; ++dim) {
      const int64_t piece = grid.piece_at(dim, topology.coordinate_at(index));
      if (infos.of(rank).shape[dim] == lengths[dim][piece]) continue;
      const int other = first_holder(dim, piece);
      fail_argument(
          "from_local: rank %d has shape %s and rank %d has shape %s, but under %s they "
          "hold the same range of dimension %d; make those extents equal",
          other, to_string(infos.of(other).shape), rank, to_string(infos.of(rank).shape),
          to_string(grid.placements()), dim);
    }
  }
  return {kFromLocal, topology, shape, grid.placements(), std::move(lengths)};
}

bool has_replicas(const MeshTopology& topology, const std::vector<Placement>& placements) {
  for (int axis = 0; axis < topology.axes() && axis < std::ssize(placements); ++axis) {
    if (placements[axis].is_replicate() && topology.shape()[axis] > 1) return true;
  }
  return false;
}

void check_replicas(const GatheredLocalInfo& infos, const Layout& layout) {
  const MeshTopology& topology = layout.topology();
  for (int index = 0; index < topology.size(); ++index) {
    Coordinate first = topology.coordinate_at(index);
    for (int axis = 0; axis < first.size(); ++axis) {
      if (layout.placements()[axis].is_replicate()) first[axis] = 0;
    }
    if (infos.of(topology.rank_at(index)).checksum == infos.of(topology.rank_at(first)).checksum)
      continue;
    fail(ErrorCode::kMismatch,
         "from_local: ranks %d and %d passed different values, but under %s they are replicas; "
         "pass the same, or use Shard or Partial for values that differ by rank",
         topology.rank_at(first), topology.rank_at(index), to_string(layout.placements()));
  }
}

DType stated_dtype(const char* operation, const Tensor& local, const DeviceMesh& mesh) {
  if (!mesh.is_member() && !local.defined()) {
    fail_argument(
        "%s: rank %d is outside the mesh and this form does not communicate, so it needs the "
        "dtype; pass Tensor::empty({0}, dtype)",
        operation, mesh.world().rank());
  }
  return local.dtype();
}

ShardTensor adopt(const char* operation, const Tensor& local, const ShardSpec& spec, DType dtype,
                  std::shared_ptr<const Halo> halo = nullptr) {
  check_shape(operation, spec.shape(), item_size(dtype));
  const Shape expected = padded_shape(spec, halo.get());
  const MeshState& mesh = spec.mesh().state();
  if (!mesh.coordinate)
    return wrap(spec, Tensor::empty(expected, dtype, mesh.device), std::move(halo));
  if (local.defined() && local.device() != mesh.device) {
    mesh.reject(wrong_device(operation, mesh.world.rank(), local.device(), mesh, mesh.device));
  }
  if (!local.defined() || local.shape() != expected) {
    mesh.reject(
        {ErrorCode::kInvalidArgument,
         absl::StrFormat("%s: rank %d passed %s, but its part of %s has shape %s%s", operation,
                         mesh.world.rank(), to_string(local), to_string(spec), to_string(expected),
                         halo != nullptr ? " with the ghost cells; pass a tensor of that shape"
                                         : "; pass a tensor of that shape, or leave out the "
                                           "global shape to have it inferred")});
  }
  return wrap(spec, local, std::move(halo));
}

}  // namespace
}  // namespace internal

ShardTensor from_local(const Tensor& local, const DeviceMesh& mesh,
                       std::vector<Placement> placements) {
  const internal::TracedCall call(mesh.world(), internal::kFromLocal, local);
  const internal::MeshTopology& topology = mesh.state().topology;
  const bool is_compared =
      mesh.is_member() && local.defined() && internal::has_replicas(topology, placements);
  const uint64_t checksum =
      is_compared ? internal::checksum(internal::kFromLocal, local.region()) : 0;
  const internal::GatheredLocalInfo infos(internal::kFromLocal, mesh.state(), local, placements,
                                          /*src=*/0, /*cuts_hash=*/0, checksum);
  internal::check_alike(infos, topology);
  const ShardSpec spec(mesh, internal::infer_layout(infos, topology, std::move(placements)));
  internal::check_replicas(infos, spec.layout());
  const DType dtype = infos.of(topology.rank_at(0)).dtype;
  return internal::with_lineage(internal::adopt(internal::kFromLocal, local, spec, dtype),
                                infos.lineage());
}

ShardTensor from_local(const Tensor& local, const ShardSpec& spec) {
  return internal::adopt(internal::kFromLocal, local, spec,
                         internal::stated_dtype(internal::kFromLocal, local, spec.mesh()));
}

ShardTensor from_local(const Tensor& local, const DeviceMesh& mesh,
                       std::vector<Placement> placements, const Shape& global_shape) {
  return from_local(local,
                    ShardSpec(mesh, internal::Layout(internal::kFromLocal, mesh.state().topology,
                                                     global_shape, std::move(placements))));
}

ShardTensor from_local_with_halo(const Tensor& padded, const ShardSpec& spec, HaloOptions options) {
  constexpr const char* kOperation = "from_local_with_halo";
  if (std::ranges::any_of(spec.placements(), &Placement::is_partial)) {
    internal::fail_argument(
        "%s: the spec is placed %s, and terms have no ghost cells; use from_local, and with_halo "
        "on its result",
        kOperation, to_string(spec.placements()));
  }
  const DType dtype = internal::stated_dtype(kOperation, padded, spec.mesh());
  // Another field may have the same ghost cells, and fill them with other values.
  if (padded.defined()) padded.storage().expose();
  if (options.boundary.empty()) options.boundary.resize(spec.shape().size(), Keep());
  return internal::adopt(
      kOperation, padded, spec, dtype,
      internal::make_halo(
          spec, internal::checked_halo_options(kOperation, std::move(options), spec, dtype)));
}

}  // namespace shardtensor
