#include "shardtensor/io/chunk_gathering.h"

#include <algorithm>

#include "shardtensor/collectives/executor/executor.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/mesh/layout.h"
#include "shardtensor/mesh/mesh_state.h"
#include "shardtensor/planner/routes/chunk_plan.h"

namespace shardtensor::internal {
namespace {

constexpr int64_t kRoundBytes = 32 << 20;
constexpr int64_t kMaxChunksPerRound = 4096;

}  // namespace

void gather_chunks(const char* operation, const ShardTensor& tensor, const ChunkGrid& grid,
                   absl::FunctionRef<void(std::vector<Chunk>)> take) {
  const MeshState& mesh = tensor.mesh().state();
  if (!mesh.coordinate) return;
  const Layout& layout = tensor.spec().layout();
  const int64_t chunk_bytes = grid.chunks.numel() * item_size(tensor.dtype());
  const ChunkRoute route(layout, grid, *mesh.coordinate,
                         std::clamp<int64_t>(kRoundBytes / chunk_bytes, 1, kMaxChunksPerRound));
  Signature signature = {.operation = operation, .dtype = tensor.dtype()};
  signature.specs.add(layout.fingerprint());
  const Shape origin = tensor.local_box().offset;

  for (int64_t round = 0; round < route.rounds(); ++round) {
    const ChunkPlan plan = route.plan_round(round);
    std::vector<Chunk> chunks;
    std::vector<Region> arrays;
    for (size_t index = 0; index < plan.chunks.size(); ++index) {
      const Box chunk = grid.box_at(plan.chunks[index]);
      const Tensor values =
          allocate_local(operation, mesh.members.get(), chunk.shape, tensor.dtype(), Device::cpu());
      const Box& own = plan.own_parts[index];
      values.slice(relative_to(own, chunk.offset))
          .copy_from(tensor.local().slice(relative_to(own, origin)));
      chunks.push_back({plan.chunks[index], values});
      arrays.push_back(values.region());
    }
    std::vector<Tensor> outgoing;
    for (const Box& box : plan.outgoing) {
      const Tensor part = tensor.local().slice(box);
      outgoing.push_back(part.device().is_cpu() ? part : part.to(Device::cpu()));
      arrays.push_back(outgoing.back().region());
    }
    execute(*mesh.cpu_members(), signature, plan.plan, arrays);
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
