#pragma once

#include <absl/container/inlined_vector.h>

#include <span>

#include "shardtensor/collectives/executor/executor.h"
#include "shardtensor/core/tensor_state.h"

namespace shardtensor::internal {

// The fields of these functions have halos and share a mesh, which this rank is a member of.

/// An exchange that is filling the ghost cells of some fields.
class GhostFill {
 public:
  /// Starts the exchange, and fills the ghost cells within reach of `HaloPlan::independent`. The
  /// fields have to live until `wait` returns. It throws if the values of a wall are being
  /// differentiated.
  GhostFill(const char* operation, std::span<const TensorState* const> fields,
            PendingPlan::Reads reads = PendingPlan::Reads::kUntilComplete,
            const Describe& describe = {});

  void wait(const Describe& describe = {});

 private:
  std::optional<PendingPlan> exchange_;
  /// These fields have walls that wait for the exchange.
  absl::InlinedVector<const TensorState*, 8> with_walls_;
};

/// Adds the ghost cells of `fields` to their owners.
void add_ghosts_to_owners(const char* operation, std::span<const TensorState* const> fields);

/// Sets the ghost cells of `field` to 0, except those beyond a `Keep()` edge.
void clear_ghosts(const TensorState& field);

}  // namespace shardtensor::internal
