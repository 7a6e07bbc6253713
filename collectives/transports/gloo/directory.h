#pragma once

#include <optional>
#include <string>

#include "shardtensor/collectives/bootstrap/bootstrap.h"
#include "shardtensor/collectives/bootstrap/launcher.h"

namespace shardtensor::internal {

/// What one rank needs to join a job whose ranks find each other through a shared directory.
struct RendezvousOptions {
  std::string directory;
  int rank = 0;
  int size = 1;
};

/// Reads the directory from SHARDTENSOR_RENDEZVOUS, and the rank and size from RANK and WORLD_SIZE
/// or else from the `launch`. Throws if they are malformed or, where `has_mpi` is false,
/// incomplete.
std::optional<RendezvousOptions> rendezvous_from_environment(const std::optional<Launch>& launch,
                                                             bool has_mpi);

/// Throws if RANK and WORLD_SIZE say that there are other ranks. Call it before running as a job of
/// one rank.
void require_no_other_ranks();

/// Connects the ranks over Gloo. Collective. It ignores what earlier jobs left in the directory,
/// and removes its own files once all ranks are connected.
Bootstrap join_directory_job(const RendezvousOptions& options);

}  // namespace shardtensor::internal
