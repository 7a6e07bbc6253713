#include "shardtensor/collectives/p2p/link_state.h"

#include "shardtensor/collectives/transports/shm/shm_context.h"

namespace shardtensor::internal {

LinkState::LinkState(Transport& carrier, const ShmContext* its_host, int own_rank, int world_size)
    : transport(carrier),
      host(its_host),
      rank(own_rank),
      has_wide_tags(carrier.traits().has_wide_tags),
      sizes(host != nullptr ? host->traits() : carrier.traits(), world_size),
      to(world_size),
      from(world_size),
      rejections(world_size) {}

}  // namespace shardtensor::internal
