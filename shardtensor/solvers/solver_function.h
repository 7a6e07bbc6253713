#pragma once

#include <memory>
#include <vector>

#include "shardtensor/solvers/solvers.h"
#include "shardtensor/solvers/vector_space.h"

namespace shardtensor::internal {

/// Calls a function that the program has given to a solver, with its operators fused, and checks
/// what it returns. The methods run inside an `OperatorCall`, and are collective.
class SolverFunction {
 public:
  enum class Role : uint8_t { kApply, kPreconditioner };

  SolverFunction(Role role, LinearMap fn, const VectorSpace& space);

  /// Returns the function's value as a vector, with no derivatives.
  ShardTensor operator()(const ShardTensor& x);
  /// Returns the function's value under any layout, with the derivatives that the thread records.
  /// Buffers that the function writes to are left without them.
  ShardTensor with_derivatives(const ShardTensor& x) { return call_watched(x, nullptr); }
  /// Returns whether the first value depended on something that is being differentiated.
  bool has_variables() const { return has_variables_; }

  /// Calls the function on `x`, to note which tensors it uses from one call to the next.
  void note_captures(const ShardTensor& x);
  /// Returns whether one of those has been destroyed. The function must not be called then, since
  /// it may have a reference to that tensor.
  bool has_lost_captures() const;

 private:
  using States = std::vector<std::weak_ptr<const TensorState>>;

  ShardTensor call(const ShardTensor& x) const;
  ShardTensor call_watched(const ShardTensor& x, States* operands) const;

  const char* name_;
  LinearMap fn_;
  const VectorSpace& space_;
  // `apply` runs in the mode of the solver's caller, since it may call `grad` itself.
  bool records_;
  bool is_first_call_;
  bool has_variables_ = false;
  States captures_;
};

}  // namespace shardtensor::internal
