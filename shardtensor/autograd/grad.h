#pragma once

#include <functional>
#include <vector>

#include "shardtensor/autograd/checkpoint.h"
#include "shardtensor/core/shard_tensor.h"

namespace shardtensor {

struct GradOptions {
  /// This keeps the saved tensors, for another pass through the same operators.
  bool retain_graph = false;
  /// This records how the gradients are computed, so that they can be differentiated in turn. This
  /// retains the graph too.
  bool create_graph = false;
  /// This is the gradient of the loss with respect to the output. It is needed unless the output is
  /// one real number.
  ShardTensor gradient = {};
};

/// Returns the gradient of `output` with respect to each of the `inputs`, and leaves every `grad()`
/// as it is. The inputs need gradients, and need not be leaves. Each result is a new tensor with
/// its input's spec and dtype, and is 0 if the output does not depend on that input. Throws if an
/// input was made, marked or overwritten after the output was computed.
///
/// Collective over all ranks that took part in computing the output.
///
///     auto slope = grad(sum(u), {x}, {.create_graph = true})[0];
///     auto curvature = grad(sum(slope), {x})[0];
std::vector<ShardTensor> grad(const ShardTensor& output, const std::vector<ShardTensor>& inputs,
                              const GradOptions& options = {});

/// Holds what a function returned, and its derivative along the tangents, which has the same form.
template <typename T>
struct JvpResult {
  T value;
  T tangent;
};

/// Returns `fn(primals)` and its derivative in the direction of the `tangents`, by forward mode.
/// There is one tangent for each primal, with its shape and mesh; an undefined one is 0. `fn` runs
/// once, on copies of the primals, and nothing is saved unless some tensor needs a gradient.
///
/// Collective. It may be nested in itself, may call `grad`, and its results may be differentiated.
JvpResult<ShardTensor> jvp(const TensorFunction& fn, const std::vector<ShardTensor>& primals,
                           const std::vector<ShardTensor>& tangents);

/// This overload takes a function with several results.
JvpResult<std::vector<ShardTensor>> jvp(
    const std::function<std::vector<ShardTensor>(const std::vector<ShardTensor>&)>& fn,
    const std::vector<ShardTensor>& primals, const std::vector<ShardTensor>& tangents);

/// This overload takes a function of one tensor.
JvpResult<ShardTensor> jvp(const std::function<ShardTensor(const ShardTensor&)>& fn,
                           const ShardTensor& primal, const ShardTensor& tangent);

}  // namespace shardtensor
