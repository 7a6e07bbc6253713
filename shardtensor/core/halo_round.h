#pragma once

#include <cstdint>
#include <span>
#include <vector>

#include "shardtensor/core/tensor_state.h"

namespace shardtensor::internal {

Region cells_of(const Region& array, const SourceCells& cells);

/// Turns a batch into its adjoint.
void reverse_into_sums(P2POps& ops);

/// Starts filling the ghost cells of `fields`, and has filled those that need no other rank by the
/// time it returns. The fields have halos and share a mesh, which this rank is a member of. With
/// `snapshots`, it sends copies of the cells, which are put there and kept until the wait.
ProcessGroup::Request start_filling_ghosts(const char* operation,
                                           std::span<const TensorState* const> fields,
                                           std::vector<Tensor>* snapshots = nullptr);

/// Adds the ghost cells of `fields` to their owners, under the same conditions.
void add_ghosts_to_owners(const char* operation, std::span<const TensorState* const> fields);

/// Sets the ghost cells of `field` to 0, but for those beyond a `Keep()` edge.
void clear_ghosts(const TensorState& field);

}  // namespace shardtensor::internal
