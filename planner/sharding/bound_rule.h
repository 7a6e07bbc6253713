#pragma once

#include <optional>
#include <span>

#include "shardtensor/mesh/layout.h"
#include "shardtensor/planner/sharding_rule.h"

namespace shardtensor::internal {

/// A rule with its inputs' shapes put in. Each letter, and each dimension of "...", is a *factor*.
class BoundRule {
 public:
  /// In place of a factor: the extent is 1, and is repeated.
  static constexpr int kBroadcast = -1;

  struct Factor {
    int64_t extent = 1;
    bool is_whole = false;
    bool reduces = false;
  };

  /// If the rule is wrong or the shapes do not fit it, `problem` says so, and nothing else is set.
  BoundRule(const ShardingRule& rule, std::span<const Layout* const> layouts);

  std::optional<std::string> problem;
  std::vector<Factor> factors;
  /// The factor of each dimension.
  std::vector<std::vector<int>> inputs;
  std::vector<int> output;
  ReduceOp reduction = ReduceOp::kSum;
  /// Sets of inputs that may together stay pending sums.
  std::vector<std::vector<int>> linear_sets;

 private:
  std::vector<int> factors_of(const std::string& letters, int spread);
  void take_extents(const std::vector<int>& dims, const Shape& shape);
  void take_options(const ShardingRule& rule);

  int broadcast_dims_ = 0;  // They are the first factors.
  std::string letters_;     // Of the rest.
};

}  // namespace shardtensor::internal
