#include "shardtensor/mpi.h"

#include "shardtensor/collectives/transports/mpi/runtime.h"
#include "shardtensor/collectives/world_state.h"

namespace shardtensor {

World world_from_mpi(MPI_Comm comm) {
  // A host that passes MPI_COMM_SELF wants its processes to be independent.
  if (comm != MPI_COMM_SELF && internal::is_mpi_alone()) {
    if (const std::optional<internal::Launch> launch = internal::launch_from_environment())
      internal::require_only_task("world_from_mpi", *launch);
  }
  return World(std::make_shared<internal::WorldState>(internal::join_mpi_job(comm)));
}

}  // namespace shardtensor
