#pragma once

#include <cstdint>
#include <memory>

#include "shardtensor/collectives/channel.h"
#include "shardtensor/collectives/process_group.h"

namespace gloo {
class Context;
}  // namespace gloo

namespace shardtensor::internal {

/// How the system schedules the thread that Gloo starts.
enum class IoThread : uint8_t {
  kYielding,  ///< It lets a running thread finish its turn.
  kDefault,
};

/// Connects every pair of ranks over TCP, passing addresses through `control` rather than files.
/// Collective; if it fails on one rank, it throws on all.
std::shared_ptr<gloo::Context> connect_gloo(ProcessGroup& control, const char* operation,
                                            Seconds timeout,
                                            IoThread io_thread = IoThread::kYielding);

}  // namespace shardtensor::internal
