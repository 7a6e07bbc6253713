#include "shardtensor/planner/routes/chunk_plan.h"

#include <algorithm>

namespace shardtensor::internal {
namespace {

// Returns the indices of the chunks whose first elements lie in `box`.
Box indices_starting_in(const ChunkGrid& grid, const Box& box) {
  Box chunk_indices = box;
  for (int dim = 0; dim < box.shape.size(); ++dim) {
    chunk_indices.offset[dim] = ceil_div(box.offset[dim], grid.chunks[dim]);
    chunk_indices.shape[dim] =
        ceil_div(box.offset[dim] + box.shape[dim], grid.chunks[dim]) - chunk_indices.offset[dim];
  }
  return chunk_indices;
}

// Returns the most chunks that start in the shard of any one rank.
int64_t most_chunks_starting(const ChunkGrid& grid, const Layout& layout) {
  int64_t most = 1;
  for (int dim = 0; dim < layout.ndim(); ++dim) {
    const CutPoints points = layout.cut_points(dim);
    int64_t along = 0;
    for (int64_t piece = 1; piece <= points.pieces(); ++piece)
      along = std::max(along, ceil_div(points[piece], grid.chunks[dim]) -
                                  ceil_div(points[piece - 1], grid.chunks[dim]));
    most *= along;
  }
  return most;
}

}  // namespace

ChunkRoute::ChunkRoute(const Layout& layout, ChunkGrid grid, const Coordinate& place,
                       int64_t chunks_per_round)
    : layout_(layout), grid_(std::move(grid)), place_(place), pattern_(place) {
  const MeshTopology& topology = layout.topology();
  for (int axis = 0; axis < place.size(); ++axis) {
    if (layout.placements()[axis].is_shard()) {
      pattern_[axis] = Layout::kAny;
    } else {
      replica_ = replica_ * topology.shape()[axis] + place[axis];
      replicas_ *= topology.shape()[axis];
    }
  }
  slots_per_round_ = replicas_ * chunks_per_round;
  rounds_ = ceil_div(most_chunks_starting(grid_, layout), slots_per_round_);

  const Box own = layout.box_at(place);
  const Box overlapping = grid_.indices_in(own);
  for (int64_t number = 0; number < overlapping.shape.numel(); ++number) {
    const Shape chunk_index = unravel_index(overlapping, number);
    const Box chunk = grid_.box_at(chunk_index);
    const Box part = intersect(chunk, own);
    if (part.offset == chunk.offset) continue;
    const auto add = [&](const Coordinate& assembler, const Box& /*first_element*/) {
      const int64_t slot =
          ravel_index(indices_starting_in(grid_, layout.box_at(assembler)), chunk_index);
      if (slot % replicas_ == replica_)
        outgoing_.emplace(slot,
                          std::pair(topology.rank_at(assembler), relative_to(part, own.offset)));
    };
    layout.for_each_holder({chunk.offset, Shape::filled(chunk_index.size(), 1)}, pattern_, add);
  }
}

ChunkPlan ChunkRoute::plan_round(int64_t round) const {
  const int64_t first = round * slots_per_round_;
  const Box starting = indices_starting_in(grid_, layout_.box_at(place_));
  const int64_t end = std::min(first + slots_per_round_, starting.shape.numel());
  ChunkPlan result;
  int array = 0;
  for (int64_t slot = first + replica_; slot < end; slot += replicas_, ++array) {
    const Box chunk = grid_.box_at(result.chunks.emplace_back(unravel_index(starting, slot)));
    layout_.for_each_holder(chunk, pattern_, [&](const Coordinate& holder, const Box& part) {
      if (holder == place_) return result.own_parts.push_back(part);
      result.plan.receives.push_back(
          {layout_.topology().rank_at(holder), {array, relative_to(part, chunk.offset)}});
    });
  }
  for (auto next = outgoing_.lower_bound(first);
       next != outgoing_.end() && next->first < first + slots_per_round_; ++next, ++array) {
    const auto& [assembler, part] = next->second;
    result.outgoing.push_back(part);
    result.plan.sends.push_back({assembler, {array, whole(part.shape)}});
  }
  return result;
}

}  // namespace shardtensor::internal
