#pragma once

#include <mpi.h>

#include "shardtensor/collectives/world.h"

namespace shardtensor {

/// A world of the ranks of `comm`, in its order. Collective over `comm`.
///
/// It works on duplicates, so the host may go on using `comm`, or free it. Starting and ending MPI
/// stay the host's affair.
World world_from_mpi(MPI_Comm comm);

}  // namespace shardtensor
