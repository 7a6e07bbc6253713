// For any constant x0, the solution of A x = b is x0 + d, where A d = r and r = b - A x0. If x0 is
// the computed solution, the correction d is 0, but it has all the derivatives of x.
//
// First derivatives by what A depends on come through the ordinary graph of r. That of d adds a
// term in (dA) d, whose value is 0. It is computed only if it will be differentiated in turn.

#include "shardtensor/solvers/implicit_derivatives.h"

#include <utility>

#include "shardtensor/autograd/engine.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/ops/elementwise.h"

namespace shardtensor::internal {
namespace {

// The inputs of this primitive are r and then stand-ins for the system's variables. Its result is
// d.
class SolutionCorrection final : public Primitive {
 public:
  SolutionCorrection(std::shared_ptr<LinearSystem> system, bool is_adjoint)
      : system_(std::move(system)), is_adjoint_(is_adjoint) {}

  uint64_t hash() const override { return hash_of("SolutionCorrection", is_adjoint_); }

  Tensors evaluate(Inputs /*inputs*/) const override {
    const VectorSpace& space = system_->space();
    return {
        expand_to(zeros(replicated_spec(space.spec().mesh(), {}), space.dtype()), space.spec())};
  }

  bool saves_outputs(WantedInputs /*wanted*/) const override { return system_->has_variables(); }

  Tensors vjp(const BackwardContext& context) const override {
    const bool matrix_varies = context.is_differentiated && system_->has_variables();
    Tensors gradients = {solved(!is_adjoint_, context.gradient(), matrix_varies)};
    if (!matrix_varies || system_->variables().empty()) return gradients;

    const ShardTensor& correction = context.outputs[0];
    const ShardTensor seed = -gradients[0];
    const BackwardOptions options = {.retain_graph = true,
                                     .create_graph = thread_context.is_recording};
    const ScopedValue is_recording(thread_context.is_recording, true);
    // The correction is a target only so that the pass stops there.
    std::vector<GradEdge> targets(system_->variables().begin(), system_->variables().end());
    targets.push_back(grad_edge_of(correction));
    const Tensors found = run_partial_backward(
        {{grad_edge_of(system_->product(is_adjoint_, correction)), seed}}, targets, options);
    gradients.insert(gradients.end(), found.begin(), found.end() - 1);
    return gradients;
  }

  Tensors jvp(const ForwardContext& context) const override {
    const ShardTensor& correction = context.outputs[0];
    const bool matrix_varies = is_differentiated(correction) && system_->has_variables();
    ShardTensor right_side = context.tangent().defined() ? context.tangent() : detached(correction);
    if (matrix_varies) {
      const ShardTensor change = tangent_of_product(correction);
      if (change.defined()) right_side = right_side - change;
    }
    return {solved(is_adjoint_, right_side, matrix_varies)};
  }

 private:
  ShardTensor solved(bool is_adjoint, const ShardTensor& b, bool matrix_varies) const {
    const ShardTensor x = system_->solve_for_derivative(is_adjoint, b);
    return with_implicit_derivatives(system_, is_adjoint, x,
                                     matrix_varies ? b - system_->product(is_adjoint, x) : b);
  }

  // Returns (dA) d for the call of `jvp` that is being served, for which d has no tangent yet.
  ShardTensor tangent_of_product(const ShardTensor& correction) const {
    TangentLevel* level = innermost_level_;
    while (level->outer != thread_context.tangent_level) level = level->outer;
    const ScopedValue in_level(thread_context.tangent_level, level);
    return tangent_of(grad_edge_of(system_->product(is_adjoint_, correction)), *level);
  }

  std::shared_ptr<LinearSystem> system_;
  bool is_adjoint_;
  // Only `jvp` reads this, which runs before `dispatch` returns.
  TangentLevel* innermost_level_ = thread_context.tangent_level;
};

}  // namespace

ShardTensor with_implicit_derivatives(const std::shared_ptr<LinearSystem>& system, bool is_adjoint,
                                      const ShardTensor& x, const ShardTensor& residual) {
  if (!is_differentiated(residual)) return x;
  Tensors inputs = {residual};
  for (const GradEdge& variable : system->variables()) inputs.push_back(attached(x, variable));
  return attached(x, grad_edge_of(dispatch(SolutionCorrection(system, is_adjoint), inputs)));
}

}  // namespace shardtensor::internal
