#include "shardtensor/core/operator_call.h"

#include <utility>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/thread_context.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/guards.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/core/view.h"
#include "shardtensor/kernels/cpu/threads.h"
#include "shardtensor/planner/sharding/solver.h"

namespace shardtensor {
namespace internal {
namespace {

[[noreturn]] void fail_communication(const char* name, const std::string& purpose) {
  fail_argument(
      "%s: no_communication is in force, and it would %s%s; redistribute the operands first", name,
      purpose,
      thread_context.operator_call != nullptr ? thread_context.operator_call->operands_text() : "");
}

[[gnu::noinline]] void refuse_stale_view(const char* name, const ShardTensor& operand) {
  const ViewOf* view_of = operand.shared_state()->view_of.get();
  if (view_of->replications == view_of->base.state(name).replications) return;
  fail_argument(
      "%s: %s is a view of a module's tensor from before that was replicated or sharded, and still "
      "has the "
      "old values; take the view inside forward",
      name, to_string(operand));
}

}  // namespace

OperatorCall::OperatorCall(const char* name, std::span<const ShardTensor> operands)
    : name_(context_.operator_call != nullptr ? context_.operator_call->name_ : name),
      operands_(operands) {
  if (operands.empty())
    fail_argument("%s: got no ShardTensor, and so no mesh; pass at least one", name_);
  const DeviceMesh& mesh = operands[0].state(name_).spec.mesh();
  if (context_.operator_call == nullptr) mesh_call_.emplace(mesh.state(), name_, operands[0]);
  for (const ShardTensor& operand : operands.subspan(1)) {
    const DeviceMesh& other = operand.state(name_).spec.mesh();
    if (&other.state() == &mesh.state() || other == mesh) continue;
    fail_argument("%s: the operands are on different meshes%s; redistribute them to one", name_,
                  operands_text());
  }
  for (const ShardTensor& operand : operands) {
    if (operand.shared_state()->view_of != nullptr) refuse_stale_view(name_, operand);
  }
  if (context_.tangent_level != nullptr || context_.level_around_local_map != nullptr) {
    for (const ShardTensor& operand : operands) refuse_hidden_tangent(name_, operand);
  }
  if (SavedTensorHooks* hooks = context_.saved_tensor_hooks) {
    for (const ShardTensor& operand : operands) hooks->see(operand);
  }
  begin(mesh);
}

OperatorCall::OperatorCall(const char* name, const ShardSpec& result)
    : name_(context_.operator_call != nullptr ? context_.operator_call->name_ : name) {
  if (context_.operator_call == nullptr) mesh_call_.emplace(result.mesh().state(), name_, result);
  begin(result.mesh());
}

void OperatorCall::begin(const DeviceMesh& mesh) {
  if (context_.operator_call != nullptr) return;
  context_.operator_call = this;
  context_.kernel_cores = mesh.world().state().cores();
}

OperatorCall::~OperatorCall() {
  if (context_.operator_call == this) context_.operator_call = nullptr;
}

ShardTensor OperatorCall::in_place_of_view(ShardTensor copy) const {
  if (context_.operator_call == this)
    copy.state(name_).storage().mark_as_copy(name_, operands_[0].state(name_).shared_storage());
  return copy;
}

ShardTensor OperatorCall::in_place_of_subscript(ShardTensor copy) const {
  if (context_.operator_call == this) copy.state(name_).gathered_by = name_;
  return copy;
}

std::string OperatorCall::operands_text() const {
  constexpr size_t kMostShown = 4;
  std::string text;
  for (size_t index = 0; index < operands_.size() && index < kMostShown; ++index) {
    text += (index == 0 ? "; got " : " and ") + to_string(operands_[index]);
  }
  return operands_.size() > kMostShown ? text + " and more" : text;
}

void fail_operands(const std::string& problem) {
  fail_argument("%s: %s%s", operation(), problem, thread_context.operator_call->operands_text());
}

void permit_communication(absl::FunctionRef<std::string()> purpose) {
  if (thread_context.is_communication_forbidden) fail_communication(operation(), purpose());
}

void permit_move(const char* name, const Layout& source, const Layout& target) {
  if (!thread_context.is_communication_forbidden || source.shape().numel() == 0 ||
      lies_within(source, target))
    return;
  fail_communication(name,
                     absl::StrFormat("move %s elements from %s to %s", to_string(source.shape()),
                                     to_string(source), to_string(target)));
}

}  // namespace internal

no_communication::no_communication()
    : was_forbidden_(std::exchange(internal::thread_context.is_communication_forbidden, true)) {}

no_communication::~no_communication() {
  internal::thread_context.is_communication_forbidden = was_forbidden_;
}

}  // namespace shardtensor
