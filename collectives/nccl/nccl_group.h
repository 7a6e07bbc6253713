#pragma once

#include <memory>

#include "shardtensor/collectives/nccl/nccl_context.h"

namespace shardtensor::internal {

/// The ranks of `host`, a group on the fabric's channel, as a group of GPUs. The fabric is open.
/// Does not communicate: the communicator is made by the first call, if no other group has made it.
std::unique_ptr<ProcessGroup> make_nccl_group(std::shared_ptr<NcclContext> nccl_context,
                                              std::shared_ptr<HostGroup> host);

}  // namespace shardtensor::internal
