#include "shardtensor/core/native_move.h"

#include <algorithm>
#include <vector>

namespace shardtensor::internal {
namespace {

bool is_throughout(const Layout& layout, bool (Placement::*kind)() const) {
  for (int axis = 0; axis < layout.topology().axes(); ++axis) {
    if (layout.topology().shape()[axis] > 1 && !(layout.placements()[axis].*kind)()) return false;
  }
  return true;
}

// The members' boxes of `sharded` within a whole tensor, or none unless they are of one size.
std::vector<Region> even_blocks(const ProcessGroup& members, const Layout& sharded,
                                const Tensor& whole) {
  std::vector<Region> blocks;
  for (const int rank : members.ranks()) {
    blocks.push_back(
        whole.region().subregion(sharded.box_at(*sharded.topology().coordinate_of(rank))));
    if (blocks.back().bytes() != blocks.front().bytes()) return {};
  }
  return blocks;
}

}  // namespace

bool run_as_native_collective(ProcessGroup& members, const Signature& signature, ShardView source,
                              ShardView target) {
  if (!members.is_native(*signature.dtype, {}) || members.size() == 1 ||
      source.layout.topology() != target.layout.topology() || source.layout.shape().numel() == 0) {
    return false;
  }
  const bool reduces = is_throughout(source.layout, &Placement::is_partial) &&
                       members.is_native(*signature.dtype, signature.reduction);
  const bool replicates = is_throughout(target.layout, &Placement::is_replicate);
  if (reduces && replicates) {
    members.all_reduce(signature, signature.reduction, source.local.region(),
                       target.local.region());
    return true;
  }
  std::vector<Region> blocks;
  if (reduces && is_throughout(target.layout, &Placement::is_shard)) {
    blocks = even_blocks(members, target.layout, source.local);
    if (!blocks.empty()) {
      members.reduce_scatter(signature, signature.reduction, blocks, target.local.region());
    }
  } else if (replicates && is_throughout(source.layout, &Placement::is_shard)) {
    blocks = even_blocks(members, source.layout, target.local);
    if (!blocks.empty()) members.all_gather(signature, source.local.region(), blocks);
  }
  return !blocks.empty();
}

}  // namespace shardtensor::internal
