#pragma once

#include "shardtensor/solvers/solver_function.h"

namespace shardtensor::internal {

/// Throws if the solution `x` ignores one of its walls on nodes. That happens if `apply` leaves
/// those nodes out, as a kernel with a margin does, since they then keep their first values.
///
/// It runs inside an `OperatorCall`, is collective over the mesh's members, and may call `apply`.
/// Dirichlet walls of 0 need no work unless the solve had a first guess.
void check_node_walls(SolverFunction& apply, const VectorSpace& space, const ShardTensor& x,
                      bool has_first_guess);

}  // namespace shardtensor::internal
