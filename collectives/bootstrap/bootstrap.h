#pragma once

#include <functional>
#include <memory>

#include "shardtensor/collectives/transports/transport.h"

namespace shardtensor::internal {

/// What a launcher gives one rank: its place in the job, and a first way to reach the others.
struct Bootstrap {
  int rank = 0;
  int size = 1;
  std::unique_ptr<Transport> control;
  /// Opens another transport over MPI, collectively, in the name of an operation. Empty if the job
  /// does not run on MPI.
  std::function<std::unique_ptr<Transport>(const char* operation, Seconds timeout)> open_mpi;
};

}  // namespace shardtensor::internal
