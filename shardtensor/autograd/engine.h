#pragma once

#include <absl/functional/function_ref.h>

#include <span>
#include <vector>

#include "shardtensor/core/primitive.h"

namespace shardtensor::internal {

/// A seed is a value that a backward pass starts from, with its gradient.
struct Seed {
  GradEdge edge;
  ShardTensor gradient;
};

/// Goes back from the seeds, and returns the gradient of each target, under the target's spec and
/// of its dtype. The gradient is undefined if the seeds do not depend on that target. With
/// `accumulates_in_leaves`, it also adds to the gradient of every other leaf that it reaches.
Tensors run_backward(const std::vector<Seed>& seeds, std::span<const GradEdge> targets,
                     const BackwardOptions& options, bool accumulates_in_leaves);

/// Works as `run_backward` does, but goes no further back than the targets. So it gives partial
/// derivatives, even if one target was computed from another.
Tensors run_partial_backward(const std::vector<Seed>& seeds, std::span<const GradEdge> targets,
                             const BackwardOptions& options);

/// Returns the distinct edges by which the graph of `output` leads to nodes whose serial number is
/// at most `last_outside`.
std::vector<GradEdge> edges_leaving(const GradEdge& output, uint64_t last_outside);

/// Computes the forward derivative of a primitive from its reverse derivative. The latter is linear
/// in the gradients, so differentiating it with respect to them transposes it.
Tensors jvp_from_vjp(const ForwardContext& context);

/// Runs a user's function on a member of `mesh`. If it throws, perhaps on this rank alone, the
/// others learn of that.
void run_user_code(const DeviceMesh& mesh, absl::FunctionRef<void()> fn);

}  // namespace shardtensor::internal
