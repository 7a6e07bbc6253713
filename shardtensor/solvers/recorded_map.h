#pragma once

#include <optional>
#include <vector>

#include "shardtensor/solvers/solver_function.h"

namespace shardtensor::internal {

/// A `RecordedMap` is a linear map that runs backwards through the graph of one call of a function.
/// So it is the function's adjoint, as the function was at that time, and calls none of the
/// program's code. It throws if a tensor that it needs has been overwritten.
///
/// The methods run inside an `OperatorCall`, and are collective.
class RecordedMap {
 public:
  /// Records the adjoint of `fn`. Returns nothing if the graph does not show all that `fn` does, as
  /// when it uses `stencil` or pointers.
  static std::optional<RecordedMap> adjoint_of(SolverFunction& fn, const VectorSpace& space);

  /// Returns the map's value, with the derivatives that the thread records.
  ShardTensor operator()(const ShardTensor& x) const;
  /// Records the adjoint of this map.
  RecordedMap adjoint(const VectorSpace& space) const;
  /// Returns the edges to the tensors that the function captured, and that need gradients.
  const std::vector<GradEdge>& variables() const { return variables_; }

 private:
  GradEdge argument_;
  GradEdge result_;
  std::vector<GradEdge> variables_;
};

/// A `MapSample` is the product of a map with fixed random vectors on both sides. Maps that differ
/// by more than rounding almost certainly have different samples.
class MapSample {
 public:
  /// Returns a new copy of the vector to apply a map to, or of the one for its adjoint.
  static ShardTensor argument(const VectorSpace& space, bool is_for_adjoint = false);

  /// `value` is what a map, or its adjoint, gave for `argument`.
  MapSample(const VectorSpace& space, const ShardTensor& value, bool is_of_adjoint = false);

  bool matches(const MapSample& other) const;

 private:
  double product_;
  double tolerance_;
};

}  // namespace shardtensor::internal
