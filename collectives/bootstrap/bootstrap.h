#pragma once

#include <functional>
#include <memory>

#include "shardtensor/collectives/transports/transport.h"

namespace shardtensor::internal {

/// What one rank starts from: its number, the size of the job, and a first transport that reaches
/// the other ranks.
struct Bootstrap {
  int rank = 0;
  int size = 1;
  std::unique_ptr<Transport> control;
  /// Opens another transport over MPI. Collective; errors name `operation`. The function is empty
  /// if the job does not run on MPI.
  std::function<std::unique_ptr<Transport>(const char* operation, Seconds timeout)> open_mpi;
  /// Opens another transport between ranks that are threads. All ranks call it equally often. The
  /// function is empty in any other job.
  std::function<std::unique_ptr<Transport>()> open_threads;
};

}  // namespace shardtensor::internal
