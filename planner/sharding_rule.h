#pragma once

#include <map>
#include <string>
#include <vector>

#include "shardtensor/base/reduce_op.h"

namespace shardtensor {
class ShardingRule;

namespace internal {
class BoundRule;
uint64_t hash_rule(const ShardingRule& rule);
}  // namespace internal

/// How the dimensions of an operator's inputs and output correspond, from which follow the layouts
/// that it can run under. It never mentions a mesh.
///
///     ShardingRule({"...mk", "...kn"}, "...mn").reduces('k').linear_in_one_of({0, 1})
///
/// Dimensions with one letter have one extent and are cut alike. "..." stands for any dimensions,
/// which broadcast. A letter that the output lacks is never cut, unless it `reduces`.
class ShardingRule {
 public:
  ShardingRule(std::vector<std::string> inputs, std::string output)
      : inputs_(std::move(inputs)), output_(std::move(output)) {}

  /// Cutting `letter` leaves each rank with a term of the result. A rule has one `op`.
  ShardingRule& reduces(char letter, ReduceOp op = ReduceOp::kSum) {
    reduced_[letter] = op;
    return *this;
  }

  /// Each rank needs all of `letter`.
  ShardingRule& keeps_whole(char letter) {
    whole_ += letter;
    return *this;
  }

  /// For a letter that only the output has.
  ShardingRule& with_extent(char letter, int64_t extent) {
    extents_[letter] = extent;
    return *this;
  }

  /// Any one of these inputs may stay a pending sum, which makes the output one.
  ShardingRule& linear_in_one_of(std::vector<int> inputs) {
    linear_ = std::move(inputs);
    return *this;
  }

  /// The inputs may stay pending sums if all of them are.
  ShardingRule& linear_in_all() {
    is_linear_in_all_ = true;
    return *this;
  }

 private:
  friend class internal::BoundRule;
  friend uint64_t internal::hash_rule(const ShardingRule& rule);

  std::vector<std::string> inputs_;
  std::string output_;
  std::map<char, ReduceOp> reduced_;
  std::map<char, int64_t> extents_;
  std::string whole_;
  std::vector<int> linear_;
  bool is_linear_in_all_ = false;
};

}  // namespace shardtensor
