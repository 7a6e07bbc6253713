#include "shardtensor/io/chunk_gathering.h"

#include <algorithm>
#include <map>

#include "shardtensor/core/tensor_state.h"
#include "shardtensor/mesh/layout.h"
#include "shardtensor/mesh/mesh_state.h"

namespace shardtensor::internal {
namespace {

constexpr int64_t kRoundBytes = 32 << 20;
constexpr int64_t kMaxChunksPerRound = 4096;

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

void gather_chunks(const char* operation, const ShardTensor& tensor, const ChunkGrid& grid,
                   absl::FunctionRef<void(std::vector<Chunk>)> take) {
  const MeshState& mesh = tensor.mesh().state();
  if (!mesh.coordinate) return;
  const Layout& layout = tensor.spec().layout();
  // The ranks that together hold one copy of the tensor have coordinates that match `pattern`.
  Coordinate pattern = *mesh.coordinate;
  int64_t replica = 0;
  int64_t replicas = 1;
  for (int axis = 0; axis < pattern.size(); ++axis) {
    if (layout.placements()[axis].is_shard()) {
      pattern[axis] = Layout::kAny;
    } else {
      replica = replica * mesh.topology.shape()[axis] + pattern[axis];
      replicas *= mesh.topology.shape()[axis];
    }
  }
  const Box own = tensor.local_box();
  const Box starting = indices_starting_in(grid, own);
  const auto own_part = [&](const Box& box) {
    return tensor.local().slice(relative_to(box, own.offset));
  };

  // These are the parts of this shard that belong to chunks which other ranks write. Each has its
  // writer's rank, and its key is the chunk's number among those that start in the writer's shard.
  std::multimap<int64_t, std::pair<int, Box>> outgoing_parts;
  const Box overlapping = grid.indices_in(own);
  for (int64_t number = 0; number < overlapping.shape.numel(); ++number) {
    const Shape chunk_index = unravel_index(overlapping, number);
    const Box chunk = grid.box_at(chunk_index);
    if (intersect(chunk, own).offset == chunk.offset) continue;
    layout.for_each_holder({chunk.offset, Shape::filled(chunk_index.size(), 1)}, pattern,
                           [&](const Coordinate& writer, const Box&) {
                             const int64_t slot = ravel_index(
                                 indices_starting_in(grid, layout.box_at(writer)), chunk_index);
                             if (slot % replicas == replica)
                               outgoing_parts.emplace(slot, std::pair(mesh.topology.rank_at(writer),
                                                                      intersect(chunk, own)));
                           });
  }

  const int64_t per_round =
      replicas *
      std::clamp<int64_t>(kRoundBytes / (grid.chunks.numel() * item_size(tensor.dtype())), 1,
                          kMaxChunksPerRound);
  const int64_t most = most_chunks_starting(grid, layout);
  Signature signature = {.operation = operation, .dtype = tensor.dtype()};
  signature.specs.add(layout.fingerprint());
  for (int64_t first = 0; first < most; first += per_round) {
    P2POps ops;
    std::vector<Tensor> outgoing;
    for (auto next = outgoing_parts.lower_bound(first);
         next != outgoing_parts.end() && next->first < first + per_round; ++next) {
      const Tensor part = own_part(next->second.second);
      outgoing.push_back(part.device().is_cpu() ? part : part.to(Device::cpu()));
      ops.sends.push_back({next->second.first, outgoing.back().region()});
    }
    std::vector<Chunk> chunks;
    for (int64_t slot = first + replica; slot < std::min(first + per_round, starting.shape.numel());
         slot += replicas) {
      const Shape chunk_index = unravel_index(starting, slot);
      const Box chunk = grid.box_at(chunk_index);
      chunks.push_back({chunk_index, allocate_local(operation, mesh.members.get(), chunk.shape,
                                                    tensor.dtype(), Device::cpu())});
      layout.for_each_holder(chunk, pattern, [&](const Coordinate& holder, const Box& part) {
        const Tensor target = chunks.back().values.slice(relative_to(part, chunk.offset));
        if (holder == *mesh.coordinate) return target.copy_from(own_part(part));
        ops.receives.push_back({mesh.topology.rank_at(holder), target.region()});
      });
    }
    mesh.cpu_members()->exchange(signature, ops);
    if (!chunks.empty()) take(std::move(chunks));
  }
}

ShardTensor without_partial(const ShardTensor& tensor) {
  std::vector<Placement> placements = tensor.placements();
  const Shape& shape = tensor.shape();
  std::ranges::replace_if(
      placements, &Placement::is_partial,
      shape.empty() ? Replicate() : Shard(dim_to_split(shape, tensor.mesh().size())));
  return placements == tensor.placements() ? tensor : tensor.detach().redistribute(placements);
}

}  // namespace shardtensor::internal
