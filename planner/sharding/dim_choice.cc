#include "shardtensor/planner/sharding/dim_choice.h"

namespace shardtensor::internal {

std::optional<int> choose_dim_to_shard(std::span<const DimCandidate> candidates, int64_t ranks) {
  const DimCandidate* longest = nullptr;
  for (const DimCandidate& dim : candidates) {
    if (dim.extent <= 1) continue;
    if (dim.pieces == 1 && (dim.extent % ranks == 0 || dim.extent >= 8 * ranks)) return dim.id;
    if (longest == nullptr || dim.piece_length() > longest->piece_length()) longest = &dim;
  }
  return longest != nullptr ? std::optional(longest->id) : std::nullopt;
}

}  // namespace shardtensor::internal
