#pragma once

#include <absl/container/inlined_vector.h>

#include <complex>

#include "shardtensor/solvers/vector_space.h"
#include "shardtensor/solvers/vector_steps.h"

namespace shardtensor::internal {

/// A `VectorPass` collects updates and inner products of vectors, and then does them in order, in
/// one pass over memory and with one all-reduce. The vectors have to outlive it, and record no
/// derivatives. A result may be an operand of the same step.
///
/// Fused operators would make the same passes, but planning them would take most of the time of an
/// iteration on a small grid.
class VectorPass {
 public:
  using Number = std::complex<double>;
  using Products = absl::InlinedVector<Number, 2>;

  explicit VectorPass(const VectorSpace& space) : space_(space) {}

  /// Sets `out` to `a * x`.
  VectorPass& scale(const ShardTensor& out, Number a, const ShardTensor& x);
  /// Sets `out` to `x + a * y`.
  VectorPass& add(const ShardTensor& out, const ShardTensor& x, Number a, const ShardTensor& y);
  /// Asks for the sum of `conj(x) * y`.
  VectorPass& dot(const ShardTensor& x, const ShardTensor& y);
  /// Works as `dot` does, for a caller that reads only the real part.
  VectorPass& real_dot(const ShardTensor& x, const ShardTensor& y);

  /// Returns the products that were asked for. Collective if there are any. Outside the mesh, they
  /// are 0.
  Products run();

 private:
  VectorPass& append(VectorStep::Kind kind, const ShardTensor* out, const ShardTensor& x,
                     const ShardTensor& y, Number factor);

  const VectorSpace& space_;
  absl::InlinedVector<VectorStep, 4> steps_;
  int64_t product_count_ = 0;
  Hash lineage_;
};

/// Returns the 2-norm of a vector, without overflow or underflow. Collective.
double norm_of_vector(const VectorSpace& space, const ShardTensor& x);

}  // namespace shardtensor::internal
