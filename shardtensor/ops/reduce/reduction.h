#pragma once

#include <absl/functional/function_ref.h>

#include "shardtensor/core/primitive.h"
#include "shardtensor/ops/arguments.h"

namespace shardtensor::internal {

/// Whether `holds` is true on any member of the mesh. Collective.
bool holds_on_any_member(const DeviceMesh& mesh, bool holds);

/// The steps of reducing some dimensions of tensors under one spec. *Totals* are local tensors of a
/// widest dtype, with the extent 1 along those dimensions. Outside the mesh they are empty, and no
/// step does anything.
class Reduction {
 public:
  /// The terms within one box of this rank's part.
  using Terms = absl::FunctionRef<Tensor(const Box& slab)>;

  /// Only sums may be taken under a `Partial` spec, which is a pending sum.
  Reduction(const ShardSpec& spec, const Dims& dims, bool keepdims);

  const ShardSpec& spec() const { return spec_; }
  const std::vector<int>& dims() const { return dims_; }
  uint64_t hash() const { return hash_of("Reduction", dims_, keepdims_); }
  /// The terms of each result.
  int64_t count() const;

  /// This rank's totals before they have taken in any terms of `dtype`.
  Tensor no_totals(ReduceOp op, DType dtype) const;
  /// This rank's totals, of its part or of terms of `dtype` computed from it.
  Tensor own(ReduceOp op, const Tensor& part) const;
  Tensor own(ReduceOp op, DType dtype, const Tensor& part, Terms terms) const;
  /// The totals over all ranks, of those that `own` gave for an input of `dtype`. Collective.
  Tensor across(ReduceOp op, const Tensor& totals, DType dtype) const;
  /// Whether something that `holds` of totals from `across` does so on any rank that would have to
  /// join in another `across`. Collective, but it sends nothing if all have the same totals.
  bool holds_anywhere(bool holds) const;
  /// Likewise for something that `holds` of a rank's own terms.
  bool holds_for_any_terms(bool holds) const {
    return is_spread_ ? holds_on_any_member(spec_.mesh(), holds) : holds;
  }

  /// The result, from totals that are the same `across` ranks.
  ShardTensor result(const Tensor& totals, DType dtype) const;
  /// Likewise from this rank's `own`. It leaves a reduction pending where that is allowed.
  ShardTensor pending_result(ReduceOp op, const Tensor& totals, DType dtype, DType input) const;
  bool leaves_pending(DType dtype) const;

  /// A result, or its gradient, with the reduced dimensions put back so that it broadcasts.
  ShardTensor unreduced(const ShardTensor& result) const;
  /// Likewise, and repeated for each of its terms without a copy.
  ShardTensor repeated(const ShardTensor& result) const;
  /// The sum of `terms` over the reduced dimensions, with the shape of a result.
  ShardTensor sum_of(const ShardTensor& terms) const;

 private:
  ShardSpec totals_spec(Placement on_reduced_axes) const;
  ShardTensor result_under(const ShardSpec& kept, const Tensor& totals, DType dtype) const;

  ShardSpec spec_;
  std::vector<int> dims_;  // Rising.
  bool keepdims_;
  Shape kept_shape_;
  bool is_single_;          // Whether the result has one element.
  bool is_spread_ = false;  // Whether several ranks have terms of one result.
};

}  // namespace shardtensor::internal
