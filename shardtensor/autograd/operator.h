#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "shardtensor/ops/operand.h"
#include "shardtensor/planner/sharding_rule.h"

namespace shardtensor {

/// An `Operator` is a user-defined operator, which works on any layout as the library's own do.
struct Operator {
  /// The name appears in errors and traces.
  std::string name;
  ShardingRule rule;

  /// Fills this rank's part of the output from its parts of the inputs, under a layout that the
  /// rule allows. All are contiguous, are on the mesh's device, and may be empty. The inputs are
  /// read-only, and have the extent 1 where they broadcast.
  std::function<void(const std::vector<Tensor>& inputs, const Tensor& output)> compute;

  /// Returns one gradient per input, given that of the output, which is the only argument that it
  /// may overwrite. An undefined gradient is 0, and one of a shape that the input broadcasts to is
  /// summed. Without this function, inputs that need gradients are refused. If it is written with
  /// operators alone, it gives second and forward derivatives too. If it takes values out of the
  /// graph, the derivatives that would be wrong throw.
  std::function<std::vector<ShardTensor>(const std::vector<ShardTensor>& inputs,
                                         const ShardTensor& gradient)>
      gradient = {};

  /// This is the dtype of the output. By default, the inputs are converted to their common dtype,
  /// which the output gets too.
  std::optional<DType> dtype = {};

  /// Runs the operator. Collective over the members of the inputs' mesh.
  ShardTensor operator()(const Operands& inputs) const;
};

}  // namespace shardtensor
