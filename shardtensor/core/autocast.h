#pragma once

// The `autocast` guard acts only on the operators that the program calls itself, and not on those
// that they are composed of. So an operator asks these functions before it opens its call.

#include <memory>
#include <span>

#include "shardtensor/base/util/thread_context.h"
#include "shardtensor/core/shard_tensor.h"

namespace shardtensor::internal {

class AutocastCopies;

/// Holds the state of a guard that has turned autocast on.
struct AutocastState {
  DType dtype;
  /// Nested guards share the copies of the outermost one.
  std::shared_ptr<AutocastCopies> copies;
};

/// Returns the dtype that gives a new guard the present state, which is float32 for off.
inline DType autocast_dtype() {
  return thread_context.autocast != nullptr ? thread_context.autocast->dtype : DType::kFloat32;
}

/// Returns whether autocast applies to an operator that is about to open its call.
inline bool is_autocasting() {
  return thread_context.autocast != nullptr && thread_context.operator_call == nullptr;
}

/// If autocast runs the operator `name` in 16 bits, this replaces its operands with ones of that
/// dtype. They pass their gradients straight to the originals, and must not reach the program.
void autocast_operands(const char* name, std::span<ShardTensor> operands);

/// Returns `x` as float32 if it is a half and autocast applies, and otherwise `x` itself.
ShardTensor autocast_to_single(const char* name, const ShardTensor& x);

}  // namespace shardtensor::internal
