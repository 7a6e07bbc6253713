#pragma once

#include <cstdint>
#include <memory>

#include "shardtensor/core/tensor_state.h"
#include "shardtensor/ops/reduce/reduction.h"

namespace shardtensor::internal {

/// Describes the *vectors* of one solve, which are the tensors with the shape, the dtype and the
/// layout of its right-hand side. The methods run inside an `OperatorCall`.
class VectorSpace {
 public:
  /// New vectors get the `lineage`. The space has `Replicate` where `model` is `Partial`.
  VectorSpace(const ShardTensor& model, uint64_t lineage);

  const ShardSpec& spec() const { return reduction_.spec(); }
  DType dtype() const { return dtype_; }
  bool has_halo() const { return halo_ != nullptr; }
  /// Returns the relative spacing of the dtype's numbers.
  double epsilon() const;

  /// Returns a vector with no halo, whose elements are unset.
  ShardTensor make() const;
  /// Returns a vector to pass to the program's functions, whose elements are unset. It has the
  /// model's halo with 0 for all the values at the edges, so that a stencil on it is linear.
  ShardTensor make_argument() const;
  /// Returns a vector whose elements are unset, with the halo and the kept ghost cells of `model`.
  ShardTensor make_like(const ShardTensor& model) const;

  /// Returns the value of `x` as a vector, for reading only. It copies only if it has to.
  ShardTensor conformed(const ShardTensor& x) const;

  /// Adds up the ranks' `totals`, with the same bits on each. Collective.
  Tensor summed_over_ranks(const Tensor& totals) const {
    return reduction_.across(ReduceOp::kSum, totals, dtype_);
  }

 private:
  Reduction reduction_;
  DType dtype_;
  std::shared_ptr<const Halo> halo_;
  uint64_t lineage_;
};

}  // namespace shardtensor::internal
