#include "shardtensor/mpi.h"

#include "shardtensor/collectives/mpi/runtime.h"
#include "shardtensor/collectives/world_state.h"

namespace shardtensor {

World world_from_mpi(MPI_Comm comm) {
  return World(std::make_shared<internal::WorldState>(internal::join_mpi_job(comm)));
}

}  // namespace shardtensor
