#include "shardtensor/solvers/solver_function.h"

#include <algorithm>
#include <unordered_map>
#include <utility>

#include "shardtensor/autograd/engine.h"
#include "shardtensor/core/lazy_evaluator.h"
#include "shardtensor/core/view.h"

namespace shardtensor::internal {
namespace {

// This class follows the operators of one call, for a function that writes to buffers of its own.
// Gradients get copies of those, since the next call overwrites them. And the buffers do not stay
// in the graph, which would grow with each call, and would make `stencil` refuse them.
class BufferWatch final : public SavedTensorHooks {
 public:
  BufferWatch() = default;
  BufferWatch(const BufferWatch&) = delete;
  BufferWatch& operator=(const BufferWatch&) = delete;
  ~BufferWatch() {
    for (auto& [address, operand] : operands_) {
      const std::shared_ptr<const TensorState> state = operand.state.lock();
      if (state != nullptr && state->storage().version() != operand.version)
        state->grad_edge = {operand.node.lock(), operand.output};
    }
  }

  void see(const ShardTensor& operand) override {
    if (outer_ != nullptr) outer_->see(operand);
    const std::shared_ptr<const TensorState>& state = base_of(operand);
    Seen& seen = operands_[state.get()];
    if (seen.state.expired())
      seen = {state, state->storage().version(), state->grad_edge.node, state->grad_edge.output};
  }

  std::shared_ptr<Saved> save(const ShardTensor& tensor) override {
    const auto seen = operands_.find(base_of(tensor).get());
    const bool is_written = seen != operands_.end() && !seen->second.state.expired() &&
                            tensor.shared_state()->storage().version() != seen->second.version;
    const ShardTensor kept =
        is_written ? with_lineage(wrap(tensor.spec(), tensor.shared_state()->local.clone()),
                                  lineage_of(tensor))
                   : tensor;
    if (outer_ != nullptr) return outer_->save(kept);
    auto saved = std::make_shared<Saved>();
    saved->keep(kept);
    return saved;
  }

  RandomState draw(RandomState& generator) override {
    return outer_ != nullptr ? outer_->draw(generator)
                             : RandomState{generator.seed, generator.calls++};
  }

  bool is_repeating() const override { return outer_ != nullptr && outer_->is_repeating(); }

  void list_operands(std::vector<std::weak_ptr<const TensorState>>& states) const {
    for (const auto& [address, operand] : operands_) states.push_back(operand.state);
  }

 private:
  // This is what a tensor was when the call first used it.
  struct Seen {
    std::weak_ptr<const TensorState> state;
    uint64_t version = 0;
    std::weak_ptr<Node> node;
    int output = 0;
  };

  static const std::shared_ptr<const TensorState>& base_of(const ShardTensor& tensor) {
    const std::shared_ptr<const ViewOf>& view_of = tensor.shared_state()->view_of;
    return (view_of != nullptr ? view_of->base : tensor).shared_state();
  }

  std::unordered_map<const TensorState*, Seen> operands_;
  SavedTensorHooks* outer_ = thread_context.saved_tensor_hooks;
  ScopedValue<SavedTensorHooks*> hooks_{thread_context.saved_tensor_hooks, this};
};

}  // namespace

SolverFunction::SolverFunction(Role role, LinearMap fn, const VectorSpace& space)
    : name_(role == Role::kApply ? "apply" : "the preconditioner"),
      fn_(std::move(fn)),
      space_(space),
      records_(role == Role::kApply && thread_context.is_recording),
      is_first_call_(role == Role::kApply) {}

ShardTensor SolverFunction::call(const ShardTensor& x) const {
  const uint64_t lineage = lineage_of(x);
  ShardTensor y;
  const auto run = [&] {
    LazyScope(LazyScope::kDefer, PointerCheck::kRunAtOnce).run([&] { y = fn_(x); });
  };
  if (x.mesh().is_member()) {
    run_user_code(x.mesh(), run);
  } else {
    const OperatorCall::Pause pause;
    run();
  }
  if (!y.defined() || y.mesh() != x.mesh() || y.shape() != x.shape() ||
      !is_storable(y.dtype(), x.dtype())) {
    fail_argument(
        "%s: %s returned %s for %s; return a tensor of the same shape on the same mesh, and make b "
        "complex if that is",
        operation(), name_, to_string(y), to_string(x));
  }
  if (lineage_of(x) != lineage) {
    fail_argument("%s: %s wrote to its argument, which the solver still needs; write to a clone()",
                  operation(), name_);
  }
  return y;
}

ShardTensor SolverFunction::call_watched(const ShardTensor& x, States* operands) const {
  BufferWatch watch;
  const ShardTensor y = call(x);
  if (operands != nullptr) watch.list_operands(*operands);
  return attached(y, grad_edge_of(y));
}

ShardTensor SolverFunction::operator()(const ShardTensor& x) {
  const ScopedValue is_recording(thread_context.is_recording, records_);
  if (std::exchange(is_first_call_, false)) {
    const ShardTensor y = with_derivatives(x);
    has_variables_ = is_differentiated(y);
    return space_.conformed(y);
  }
  const ScopedValue<TangentLevel*> no_tangents(thread_context.tangent_level, nullptr);
  return space_.conformed(has_variables_ ? with_derivatives(x) : call(x));
}

void SolverFunction::note_captures(const ShardTensor& x) {
  const ScopedValue is_recording(thread_context.is_recording, records_);
  const ScopedValue<TangentLevel*> no_tangents(thread_context.tangent_level, nullptr);
  call_watched(x, &captures_);
  // What the function keeps only until its next call has gone after this one.
  call_watched(x, nullptr);
  std::erase_if(captures_, [&](const std::weak_ptr<const TensorState>& state) {
    return state.expired() || state.lock() == x.shared_state();
  });
}

bool SolverFunction::has_lost_captures() const {
  return std::ranges::any_of(captures_, &States::value_type::expired);
}

}  // namespace shardtensor::internal
