#include "shardtensor/mesh/shard_spec.h"

#include <absl/strings/str_format.h>

#include <algorithm>
#include <ostream>
#include <utility>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/collectives/trace/traced_call.h"
#include "shardtensor/mesh/box_grid.h"
#include "shardtensor/mesh/layout.h"
#include "shardtensor/mesh/mesh_state.h"

namespace shardtensor {

ShardSpec::ShardSpec(const DeviceMesh& mesh, const Shape& shape, std::vector<Placement> placements,
                     const Cuts& cuts)
    : ShardSpec(mesh, internal::Layout("ShardSpec", mesh.state().topology, shape,
                                       std::move(placements), cuts)) {}

ShardSpec::ShardSpec(DeviceMesh mesh, internal::Layout layout) {
  struct Owner {
    internal::Layout layout;
    Core core;
  };
  const auto owner = std::make_shared<Owner>(Owner{std::move(layout), {std::move(mesh), nullptr}});
  owner->core.layout = &owner->layout;
  core_ = {owner, &owner->core};
}

ShardSpec::ShardSpec(DeviceMesh mesh, std::shared_ptr<const internal::Layout> layout) {
  struct Sharer : Core {
    std::shared_ptr<const internal::Layout> shared;
  };
  core_ = std::make_shared<Sharer>(Sharer{{std::move(mesh), layout.get()}, std::move(layout)});
}

ShardSpec ShardSpec::from_boxes(const World& world, const Box& own, const MeshOptions& options) {
  constexpr const char* kOperation = "from_boxes";
  using internal::ShapeRecord;
  const internal::TracedCall call(world, kOperation);
  std::vector<Box> boxes;
  for (const auto& [offset, shape] :
       internal::gather_values(world.state().control(options.timeout), kOperation,
                               std::array{ShapeRecord(own.offset), ShapeRecord(own.shape)})) {
    boxes.push_back({offset.shape(), shape.shape()});
  }
  internal::Layout layout = internal::layout_of_boxes(kOperation, boxes);
  const internal::MeshTopology grid = layout.topology();
  return ShardSpec(DeviceMesh::from_ranks(world, grid.shape(), grid.ranks(), options),
                   std::move(layout));
}

const Shape& ShardSpec::shape() const { return layout().shape(); }

const std::vector<Placement>& ShardSpec::placements() const { return layout().placements(); }

Cuts ShardSpec::cuts() const {
  std::vector<std::vector<int64_t>> lengths(layout().ndim());
  for (int dim = 0; dim < layout().ndim(); ++dim) lengths[dim] = layout().piece_lengths(dim);
  return lengths;
}

Box ShardSpec::box(int rank) const {
  if (const auto coordinate = layout().topology().coordinate_of(rank)) {
    return layout().box_at(*coordinate);
  }
  if (rank < 0 || rank >= mesh().world().size()) {
    internal::fail_argument("box: the job has no rank %d; pass a world rank from 0 to %d", rank,
                            mesh().world().size() - 1);
  }
  // Outside the mesh, even a scalar's box has to be empty, so it gets one dimension.
  return internal::whole(Shape::filled(std::max(layout().ndim(), 1), 0));
}

size_t ShardSpec::hash() const { return layout().hash(); }

bool operator==(const ShardSpec& a, const ShardSpec& b) {
  return a.core_ == b.core_ || (a.layout() == b.layout() && a.mesh() == b.mesh());
}

std::string to_string(const ShardSpec& spec) {
  return absl::StrFormat("ShardSpec(%s, %s, %s)", to_string(spec.shape()), to_string(spec.layout()),
                         to_string(spec.mesh()));
}

std::ostream& operator<<(std::ostream& out, const ShardSpec& spec) {
  return out << to_string(spec);
}

}  // namespace shardtensor
