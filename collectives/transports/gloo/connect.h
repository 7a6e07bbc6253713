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
  kYielding,  ///< The thread lets a running thread finish its time slice.
  kDefault,
};

/// The ranks of a world that are to be connected, and the means by which they exchange addresses
/// before that.
struct RanksToConnect {
  const char* operation;
  int rank;
  int size;
  Gather gather;
};

RanksToConnect ranks_to_connect(ProcessGroup& control, const char* operation);

/// Connects every pair of ranks over TCP, on the addresses that `listening_address` chooses.
/// Collective. If it fails on one rank, it throws on all.
std::shared_ptr<gloo::Context> connect_gloo(const RanksToConnect& ranks, Seconds timeout,
                                            const std::string& network_interface = {},
                                            IoThread io_thread = IoThread::kYielding);

}  // namespace shardtensor::internal
