#pragma once

#include <cstdint>
#include <memory>

#include "shardtensor/collectives/channel.h"
#include "shardtensor/collectives/process_group.h"

namespace shardtensor::internal {

/// The process group of the CPU backends, with every rank of the channel in it. `id` tells it from
/// the channel's other groups.
std::unique_ptr<ProcessGroup> make_host_group(std::shared_ptr<Channel> channel, uint64_t id,
                                              Seconds timeout);

}  // namespace shardtensor::internal
