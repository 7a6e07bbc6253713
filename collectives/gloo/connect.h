#pragma once

#include <memory>

#include "shardtensor/collectives/channel.h"
#include "shardtensor/collectives/process_group.h"

namespace gloo {
class Context;
}  // namespace gloo

namespace shardtensor::internal {

/// Connects every pair of ranks over TCP, passing addresses through `control` rather than files.
/// Collective; if it fails on one rank, it throws on all.
std::shared_ptr<gloo::Context> connect_gloo(ProcessGroup& control, const char* operation,
                                        Seconds timeout);

}  // namespace shardtensor::internal
