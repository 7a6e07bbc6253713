#pragma once

#include <array>

#include "shardtensor/kernels/portable/jobs.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// A box of queries, and the box of keys and values that they attend to. Tensors are [batch, 1 to 3
/// dimensions, heads, width], of float32 or float64.
class NeighborhoodTile {
 public:
  /// `geometry` has all but the pass. Its first lines have the extent 1 if the tensors lack them.
  NeighborhoodTile(const Neighborhoods& geometry, const Tensor& queries, const Tensor& keys,
                   const Tensor& values);

  Tensor attend() const;
  /// Those of the queries, keys and values.
  std::array<Tensor, 3> gradients(const Tensor& of_result) const;

 private:
  Tensor per_query(int64_t width) const;
  Jobs jobs_for(Neighborhoods::Pass pass, const Tensor& out) const;

  Neighborhoods geometry_;
  Tensor queries_;
  Tensor keys_;
  Tensor values_;
  Tensor weights_;
};

}  // namespace shardtensor::internal
