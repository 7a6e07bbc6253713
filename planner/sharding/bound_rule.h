#pragma once

#include <optional>
#include <span>

#include "shardtensor/mesh/layout.h"
#include "shardtensor/planner/sharding_rule.h"

namespace shardtensor::internal {

/// A sharding rule applied to the shapes of its inputs. Each letter, and each dimension of "...",
/// is a *factor*.
class BoundRule {
 public:
  /// This stands in for the factor of a dimension that has extent 1 and is broadcast.
  static constexpr int kBroadcast = -1;

  struct Factor {
    int64_t extent = 1;
    bool is_whole = false;
    bool reduces = false;
  };

  /// If the rule is wrong or the shapes do not fit it, `problem` says why, and the other members
  /// must not be used.
  BoundRule(const ShardingRule& rule, std::span<const Layout* const> layouts);

  std::optional<std::string> problem;
  std::vector<Factor> factors;
  /// These give the factor of each dimension of each input, and of the output.
  std::vector<std::vector<int>> inputs;
  std::vector<int> output;
  ReduceOp reduction = ReduceOp::kSum;
  /// The sets of inputs that may together stay `Partial` sums.
  std::vector<std::vector<int>> linear_sets;

 private:
  std::vector<int> factors_of(const std::string& letters, int dots_dims);
  void take_extents(const std::vector<int>& dims, const Shape& shape);
  void take_options(const ShardingRule& rule);

  int broadcast_dims_ = 0;  // The dimensions of "..." are the first factors.
  std::string letters_;     // The letters of the remaining factors.
};

}  // namespace shardtensor::internal
