#include "shardtensor/collectives/wire.h"

#include <algorithm>
#include <bit>

#include "shardtensor/base/fail.h"
#include "shardtensor/collectives/same_host/neighbourhood.h"

namespace shardtensor::internal {
namespace {

constexpr int64_t kSmallestMessage = 2 << 10;
constexpr int64_t kLargestInline = 64 << 10;

}  // namespace

void fail_connection(int rank, int peer) {
  fail(ErrorCode::kTransport,
       "rank %d lost its connection to rank %d, which has failed or left the job; make sure that "
       "every rank makes this call",
       rank, peer);
}

int64_t affordable(int64_t wanted, int world_size) {
  const auto share = static_cast<uint64_t>(kStagingBudget / 4 / world_size);
  return std::clamp(static_cast<int64_t>(std::bit_floor(share)), kSmallestMessage, wanted);
}

int64_t inline_bytes_for(int world_size) { return affordable(kLargestInline, world_size); }

int64_t staging_bound(const Transport::Traits& traits, int world_size, int64_t streams,
                      int64_t long_streams) {
  const int64_t one_slot_each = long_streams * affordable(traits.chunk_bytes, world_size);
  return streams * (int64_t{sizeof(Header)} + inline_bytes_for(world_size)) +
         std::min(traits.window * one_slot_each, std::max(kStagingBudget, one_slot_each));
}

Wire::Wire(Transport& carrier, const Neighbourhood* its_host, int own_rank, int world_size)
    : transport(carrier),
      host(its_host),
      rank(own_rank),
      traits(host != nullptr ? host->traits() : carrier.traits()),
      inline_bytes(inline_bytes_for(world_size)),
      to(world_size),
      from(world_size),
      rejections(world_size) {
  traits.chunk_bytes = affordable(traits.chunk_bytes, world_size);
}

}  // namespace shardtensor::internal
