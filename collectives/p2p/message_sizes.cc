#include "shardtensor/collectives/p2p/message_sizes.h"

#include <bit>

namespace shardtensor::internal {
namespace {

constexpr int64_t kSmallestMessage = 2 << 10;
constexpr int64_t kLargestInline = 64 << 10;

// Returns the largest size, up to `wanted`, at which two messages per peer take half the budget.
int64_t affordable(int64_t wanted, int world_size) {
  const auto share = static_cast<uint64_t>(kStagingBudget / 4 / world_size);
  return std::clamp(static_cast<int64_t>(std::bit_floor(share)), kSmallestMessage, wanted);
}

}  // namespace

MessageSizes::MessageSizes(const Transport::Traits& traits, int world_size)
    : inline_bytes(affordable(kLargestInline, world_size)),
      chunk_bytes(affordable(traits.chunk_bytes, world_size)),
      // If ordinary chunks are smaller than the eager limit, they need no handshake either.
      eager_bytes(traits.eager_bytes <= chunk_bytes ? traits.eager_bytes : 0),
      window(traits.window) {}

int64_t MessageSizes::staging_bound(int64_t streams, int64_t long_streams) const {
  const int64_t one_slot_each = long_streams * chunk_bytes;
  return streams * (int64_t{sizeof(Header)} + inline_bytes) +
         std::min(window * one_slot_each, std::max(kStagingBudget, one_slot_each));
}

}  // namespace shardtensor::internal
