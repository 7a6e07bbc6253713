#pragma once

#include <mpi.h>

#include "shardtensor/collectives/seat.h"

namespace shardtensor::internal {

/// Whether MPI is running. Under a launcher, this starts it if the program has not, and then ends
/// it at exit.
bool ensure_mpi_if_launched();

/// Collective over `comm`, which is duplicated and otherwise left alone.
Seat join_mpi_job(MPI_Comm comm);

}  // namespace shardtensor::internal
