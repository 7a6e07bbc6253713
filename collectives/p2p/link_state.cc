#include "shardtensor/collectives/p2p/link_state.h"

#include "shardtensor/collectives/transports/shm/shm_context.h"

namespace shardtensor::internal {

LinkState::LinkState(Transport& its_transport, const ShmContext* its_shm, int own_rank,
                     int world_size)
    : transport(its_transport),
      shm(its_shm),
      rank(own_rank),
      has_wide_tags(its_transport.traits().has_wide_tags),
      sizes(shm != nullptr ? shm->traits() : its_transport.traits(), world_size),
      to(world_size),
      from(world_size),
      rejections(world_size) {}

}  // namespace shardtensor::internal
