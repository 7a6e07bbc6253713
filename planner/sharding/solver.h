#pragma once

#include "shardtensor/planner/sharding/bound_rule.h"

namespace shardtensor::internal {

/// Chooses the layouts that an operator's inputs and output have while it runs.
class Solver {
 public:
  /// Picks, for each mesh axis, the choice that moves the fewest elements. A `Partial` output
  /// counts as moved, unless `defers_sums` is set and it is the sum over a sharded factor. The
  /// `layouts` have one topology, and they and the `rule` outlive the solver.
  Solver(const BoundRule& rule, std::span<const Layout* const> layouts, bool defers_sums = false);

  Layout input(const char* operation, int index) const;
  Layout output(const char* operation) const;

 private:
  /// What a mesh axis does: it cuts a factor, or carries the `Partial` terms of a linear set, or
  /// replicates everything.
  struct Choice {
    int factor = BoundRule::kBroadcast;
    const std::vector<int>* terms = nullptr;
  };

  std::vector<Choice> candidates(int axis) const;
  std::optional<int> best_factor_to_cut(int axis) const;
  bool meets_replicas(int axis, int input) const;
  double cost(int axis, Choice choice) const;
  Placement placement_of(const std::vector<int>& dims, Choice choice) const;
  Placement input_placement(int index, Choice choice) const;
  std::vector<int64_t> cuts_of(int factor) const;
  Layout layout_of(const char* operation, const std::vector<int>& dims,
                   std::vector<Placement> placements) const;

  const BoundRule& rule_;
  std::span<const Layout* const> layouts_;
  const MeshTopology& topology_;
  bool defers_sums_;
  std::vector<Choice> choices_;
  std::vector<std::vector<int64_t>> cuts_;  // The lengths of each factor's pieces.
};

/// Returns the axes of more than one rank that shard `dim`.
std::vector<int> cutting_axes(const Layout& layout, int dim);

/// Whether every rank's shard under `target` lies within its shard under `source`, and any
/// `Partial` terms stay as they are.
bool lies_within(const Layout& source, const Layout& target);

}  // namespace shardtensor::internal
