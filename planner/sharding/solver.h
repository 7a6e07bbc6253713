#pragma once

#include "shardtensor/planner/sharding/bound_rule.h"

namespace shardtensor::internal {

/// Where a rule's tensors are while the operator runs.
class Solver {
 public:
  /// Picks, for each mesh axis, what moves the fewest elements, counting a pending sum in the
  /// output as moved. The `layouts` are on one topology, and outlive it like the `rule`.
  Solver(const BoundRule& rule, std::span<const Layout* const> layouts);

  Layout input(const char* operation, int index) const;
  Layout output(const char* operation) const;

 private:
  /// What an axis does: cut a factor, or carry the terms of a linear set, or neither.
  struct Choice {
    int factor = BoundRule::kBroadcast;
    const std::vector<int>* terms = nullptr;
  };

  std::vector<Choice> candidates(int axis) const;
  std::optional<int> spare_factor(int axis) const;
  double cost(int axis, Choice choice) const;
  Placement placement_of(const std::vector<int>& dims, Choice choice) const;
  Placement input_placement(int index, Choice choice) const;
  std::vector<int64_t> cuts_of(int factor) const;
  Layout layout_of(const char* operation, const std::vector<int>& dims,
                   std::vector<Placement> placements) const;

  const BoundRule& rule_;
  std::span<const Layout* const> layouts_;
  const MeshTopology& topology_;
  std::vector<Choice> choices_;
  std::vector<std::vector<int64_t>> cuts_;  // By factor.
};

/// The axes of more than one rank that shard `dim`.
std::vector<int> cutting_axes(const Layout& layout, int dim);

/// Whether every rank's part under `target` lies within its part under `source`, term for term.
bool lies_within(const Layout& source, const Layout& target);

}  // namespace shardtensor::internal
