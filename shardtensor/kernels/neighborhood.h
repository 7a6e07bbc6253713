#pragma once

#include <array>

#include "shardtensor/kernels/portable/compact_args.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// A tile is a box of queries, with the box of keys and values that they attend to. Its tensors are
/// float32 or float64, with the shape [batch, 1 to 3 dimensions, heads, width].
class NeighborhoodTile {
 public:
  /// `geometry` needs every member but `pass`. If the tensors have fewer than 3 dimensions of
  /// space, its first lines have the extent 1.
  NeighborhoodTile(const Neighborhoods& geometry, const Tensor& queries, const Tensor& keys,
                   const Tensor& values);

  Tensor attend() const;
  /// Returns the gradients of the queries, the keys and the values.
  std::array<Tensor, 3> gradients(const Tensor& of_result) const;

 private:
  Tensor per_query(int64_t width) const;
  CompactArgs<Neighborhoods> args_for(Neighborhoods::Pass pass, const Tensor& out) const;

  Neighborhoods geometry_;
  Tensor queries_;
  Tensor keys_;
  Tensor values_;
  Tensor weights_;
};

}  // namespace shardtensor::internal
