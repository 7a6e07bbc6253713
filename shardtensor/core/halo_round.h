#pragma once

#include <span>

#include "shardtensor/collectives/executor/executor.h"
#include "shardtensor/core/tensor_state.h"

namespace shardtensor::internal {

// The fields of these functions have halos and share a mesh, which this rank is a member of.

/// An exchange that is filling the ghost cells of some fields.
class GhostFill {
 public:
  /// Starts the exchange, and fills the ghost cells that need no other rank.
  GhostFill(const char* operation, std::span<const TensorState* const> fields,
            PendingPlan::Reads reads = PendingPlan::Reads::kUntilComplete,
            const Describe& describe = {});

  void wait(const Describe& describe = {}) { exchange_->wait(describe); }

 private:
  std::optional<PendingPlan> exchange_;
};

/// Adds the ghost cells of `fields` to their owners.
void add_ghosts_to_owners(const char* operation, std::span<const TensorState* const> fields);

/// Sets the ghost cells of `field` to 0, except those beyond a `Keep()` edge.
void clear_ghosts(const TensorState& field);

}  // namespace shardtensor::internal
