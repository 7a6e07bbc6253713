#pragma once

#include <memory>

#include "shardtensor/collectives/nccl/nccl_context.h"

namespace shardtensor::internal {

/// Makes a group of GPUs from the ranks of `cpu_group`, which is on the channel of `nccl_context`.
/// The context has to be open. This does not communicate: the first call on the group creates the
/// communicator, unless another group has.
std::unique_ptr<ProcessGroup> make_nccl_group(std::shared_ptr<NcclContext> nccl_context,
                                              std::shared_ptr<CpuGroup> cpu_group);

}  // namespace shardtensor::internal
