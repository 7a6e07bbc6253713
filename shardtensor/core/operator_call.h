#pragma once

#include <absl/container/inlined_vector.h>

#include <optional>
#include <span>
#include <string>

#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/mesh/mesh_call.h"

namespace shardtensor::internal {

/// An `OperatorCall` is the scope of a public operator. Operators call each other, and errors,
/// traces and signatures name the outermost one.
class OperatorCall {
 public:
  /// Throws unless the operands are defined and on one mesh. They must outlive the call.
  OperatorCall(const char* name, std::span<const ShardTensor> operands);
  OperatorCall(const char* name, const ShardTensor& operand) : OperatorCall(name, {&operand, 1}) {}
  /// Begins a call that has no operands.
  OperatorCall(const char* name, const ShardSpec& result);
  OperatorCall(const OperatorCall&) = delete;
  OperatorCall& operator=(const OperatorCall&) = delete;
  ~OperatorCall();

  /// While the program's own code runs inside a call, each operator that it uses is outermost.
  class Pause {
   public:
    Pause() = default;

   private:
    ScopedValue<const OperatorCall*> paused_{thread_context.operator_call, nullptr};
    ScopedValue<ProcessGroup*> lineage_group_{thread_context.lineage_group, nullptr};
    ScopedValue<uint64_t> lineage_{thread_context.lineage, 0};
  };

  const char* name() const { return name_; }
  /// Returns `copy`, which is the call's result, and which NumPy would have made a view of the
  /// first operand. If the program made this call, a write to the copy throws while that is in use.
  ShardTensor in_place_of_view(ShardTensor copy) const;
  /// Returns `copy`, which is the call's result, and which NumPy writes as `x[index]`. A write to
  /// it throws while it is a temporary.
  ShardTensor in_place_of_subscript(ShardTensor copy) const;
  /// Describes the operands, as in "; got A and B". The text is empty if there are none.
  std::string operands_text() const;

 private:
  void begin(const DeviceMesh& mesh);

  ThreadContext& context_ = thread_context;
  const char* name_;
  std::span<const ShardTensor> operands_;
  std::optional<MeshCall> mesh_call_;
};

/// Returns the name of the outermost call on this thread. A call must be in progress.
inline const char* operation() { return thread_context.operator_call->name(); }

/// Throws `kInvalidArgument` with the name of the outermost call, the problem, and the call's
/// operands.
[[noreturn]] void fail_operands(const std::string& problem);

/// Under `no_communication`, throws an error that says what the call would do.
void permit_communication(absl::FunctionRef<std::string()> purpose);

/// Under `no_communication`, throws if moving from `source` to `target` would send elements between
/// ranks.
void permit_move(const char* name, const Layout& source, const Layout& target);

}  // namespace shardtensor::internal
