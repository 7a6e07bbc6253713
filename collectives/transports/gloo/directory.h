#pragma once

#include <optional>
#include <string>

#include "shardtensor/collectives/bootstrap/bootstrap.h"
#include "shardtensor/collectives/bootstrap/launcher.h"

namespace shardtensor::internal {

/// One rank's way into a job that meets in a shared directory.
struct Invitation {
  std::string directory;
  int rank = 0;
  int size = 1;
};

/// The invitation in SHARDTENSOR_RENDEZVOUS, with RANK and WORLD_SIZE or else the numbers of the
/// `launch`. Throws if they are malformed or, where `has_mpi` is false, incomplete.
std::optional<Invitation> invitation_from_environment(const std::optional<Launch>& launch,
                                                      bool has_mpi);

/// Throws if RANK and WORLD_SIZE say that there are other ranks. Call it before running as a job of
/// one rank.
void require_no_other_ranks();

/// Connects the ranks over Gloo. Collective. It ignores what earlier jobs left in the directory,
/// and removes its own files once all have met.
Bootstrap meet_in_directory(const Invitation& invitation);

}  // namespace shardtensor::internal
