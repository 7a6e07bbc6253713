#include "shardtensor/collectives/p2p/message_sizes.h"

#include <bit>

namespace shardtensor::internal {
namespace {

constexpr int64_t kSmallestMessage = 2 << 10;
constexpr int64_t kLargestInline = 64 << 10;

// Returns the largest size, up to `wanted`, at which two messages per peer take half the budget.
int64_t affordable(int64_t wanted, int peers) {
  if (wanted * peers <= kStagingBudget / 4) return wanted;
  const auto share = static_cast<uint64_t>(kStagingBudget / 4 / peers);
  return std::clamp(static_cast<int64_t>(std::bit_floor(share)), kSmallestMessage, wanted);
}

}  // namespace

MessageSizes::MessageSizes(const Transport::Traits& traits, int its_world_size)
    : inline_bytes(affordable(kLargestInline, its_world_size)),
      largest_chunk_bytes(traits.chunk_bytes),
      eager_bytes(traits.eager_bytes),
      window(traits.window),
      world_size(its_world_size) {}

int64_t MessageSizes::chunk_bytes_for(int most_peers) const {
  return affordable(largest_chunk_bytes,
                    most_peers > 0 ? std::min(most_peers, world_size) : world_size);
}

int64_t MessageSizes::staging_bound(int64_t streams, int64_t long_streams, int most_peers) const {
  const int64_t one_slot_each = long_streams * chunk_bytes_for(most_peers);
  return streams * (int64_t{sizeof(Header)} + inline_bytes) +
         std::min(window * one_slot_each, std::max(kStagingBudget, one_slot_each));
}

}  // namespace shardtensor::internal
