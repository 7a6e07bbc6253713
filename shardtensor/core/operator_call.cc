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

thread_local const OperatorCall* outermost = nullptr;
thread_local bool is_communication_forbidden = false;

[[noreturn]] void fail_communication(const char* name, const std::string& purpose) {
  fail_argument(
      "%s: no_communication is in force, and it would %s%s; redistribute the operands first", name,
      purpose, outermost != nullptr ? outermost->operands_text() : "");
}

void refuse_stale_view(const char* name, const ShardTensor& operand) {
  const ViewOf* view_of = operand.state(name).view_of.get();
  if (view_of == nullptr || view_of->replications == view_of->base.state(name).replications) return;
  fail_argument(
      "%s: %s is a view of a module's tensor from before that was replicated, and still has the "
      "old "
      "values; take the view inside forward",
      name, to_string(operand));
}

}  // namespace

OperatorCall::OperatorCall(const char* name, std::span<const ShardTensor> operands)
    : name_(outermost != nullptr ? outermost->name_ : name), operands_(operands) {
  if (operands.empty())
    fail_argument("%s: got no ShardTensor, and so no mesh; pass at least one", name_);
  const DeviceMesh& mesh = operands[0].state(name_).spec.mesh();
  if (outermost == nullptr) mesh_call_.emplace(mesh.state(), name_, operands[0]);
  for (const ShardTensor& operand : operands.subspan(1)) {
    if (operand.state(name_).spec.mesh() == mesh) continue;
    fail_argument("%s: the operands are on different meshes%s; redistribute them to one", name_,
                  operands_text());
  }
  for (const ShardTensor& operand : operands) refuse_stale_view(name_, operand);
  if (SavedTensorHooks* hooks = SavedTensorHooks::current()) {
    for (const ShardTensor& operand : operands) hooks->see(operand);
  }
  begin(mesh);
}

OperatorCall::OperatorCall(const char* name, const ShardSpec& result)
    : name_(outermost != nullptr ? outermost->name_ : name) {
  if (outermost == nullptr) mesh_call_.emplace(result.mesh().state(), name_, result);
  begin(result.mesh());
}

void OperatorCall::begin(const DeviceMesh& mesh) {
  if (outermost != nullptr) return;
  outermost = this;
  thread_context.kernel_cores = mesh.world().state().cores();
}

OperatorCall::~OperatorCall() {
  if (outermost == this) outermost = nullptr;
}

ShardTensor OperatorCall::in_place_of_view(ShardTensor copy) const {
  if (outermost == this)
    copy.state(name_).storage().mark_as_copy(name_, operands_[0].state(name_).storage());
  return copy;
}

ShardTensor OperatorCall::in_place_of_subscript(ShardTensor copy) const {
  if (outermost == this) copy.state(name_).gathered_by = name_;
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

OperatorCall::Pause::Pause() : paused_(std::exchange(outermost, nullptr)) {}

OperatorCall::Pause::~Pause() { outermost = paused_; }

const char* operation() { return outermost->name(); }

void fail_operands(const std::string& problem) {
  fail_argument("%s: %s%s", operation(), problem, outermost->operands_text());
}

void permit_communication(absl::FunctionRef<std::string()> purpose) {
  if (is_communication_forbidden) fail_communication(operation(), purpose());
}

void permit_move(const char* name, const Layout& source, const Layout& target) {
  if (!is_communication_forbidden || source.shape().numel() == 0 || lies_within(source, target))
    return;
  fail_communication(name,
                     absl::StrFormat("move %s elements from %s to %s", to_string(source.shape()),
                                     to_string(source), to_string(target)));
}

}  // namespace internal

no_communication::no_communication()
    : was_forbidden_(std::exchange(internal::is_communication_forbidden, true)) {}

no_communication::~no_communication() { internal::is_communication_forbidden = was_forbidden_; }

}  // namespace shardtensor
