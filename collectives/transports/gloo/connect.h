#pragma once

#include <cstdint>
#include <memory>
#include <string>

#include "shardtensor/collectives/fault/timeout.h"
#include "shardtensor/collectives/metadata.h"

namespace gloo {
class Context;
}  // namespace gloo

namespace shardtensor::internal {

/// How the system schedules the thread that Gloo starts.
enum class IoThread : uint8_t {
  kYielding,  ///< It lets a running thread finish its turn.
  kDefault,
};

/// The ranks of a world, and how they pass addresses before they are connected.
struct Meeting {
  const char* operation;
  int rank;
  int size;
  Gather gather;
};

Meeting meeting_of(ProcessGroup& control, const char* operation);

/// Connects every pair of ranks over TCP; see `listening_address` for where. Collective; if it
/// fails on one rank, it throws on all.
std::shared_ptr<gloo::Context> connect_gloo(const Meeting& meeting, Seconds timeout,
                                            const std::string& network_interface = {},
                                            IoThread io_thread = IoThread::kYielding);

}  // namespace shardtensor::internal
