#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "shardtensor/ops/operand.h"
#include "shardtensor/planner/sharding_rule.h"

namespace shardtensor {

/// An operator of the program's own, which works on any layout as the library's do.
struct Operator {
  /// For errors and traces.
  std::string name;
  ShardingRule rule;

  /// Fills this rank's part of the output from its parts of the inputs, under a layout that the
  /// rule allows. All are contiguous, are on the mesh's device, and may be empty. The inputs are
  /// read-only, and have the extent 1 where they broadcast.
  std::function<void(const std::vector<Tensor>& inputs, const Tensor& output)> compute;

  /// Returns one gradient per input, given that of the output, which alone it may overwrite. One
  /// that is undefined is 0, and one that the input broadcasts to is summed. Without this function,
  /// inputs that need gradients are refused. If it is written with operators alone, it gives second
  /// and forward derivatives too. If it takes values out of the graph, those that would be wrong
  /// throw.
  std::function<std::vector<ShardTensor>(const std::vector<ShardTensor>& inputs,
                                         const ShardTensor& gradient)>
      gradient = {};

  /// Of the output. By default, the inputs are converted to their common dtype, which it gets too.
  std::optional<DType> dtype = {};

  /// Collective.
  ShardTensor operator()(const Operands& inputs) const;
};

}  // namespace shardtensor
