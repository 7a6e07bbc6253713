#pragma once

#include <shardtensor/shardtensor.h>

#include "tools/bench/simulation/cg_problem.h"

namespace shardtensor::tools {

/// These are the loops that an expert writes for conjugate gradients: the product is fused with its
/// inner product, and the updates with each other. The arrays are on huge pages, like ours.
class CgByHand {
 public:
  /// `b` is sharded along dimension 0 over all ranks, none of whose shards is empty.
  explicit CgByHand(const ShardTensor& b);

  /// Takes `kPoissonIterations` iterations from 0.
  void solve();
  const Tensor& solution() const { return x_; }

 private:
  void exchange_ghosts();

  Tensor b_;
  Tensor x_;
  Tensor residual_;
  Tensor product_;
  /// This array has ghost cells along every dimension.
  Tensor direction_;
  int below_;
  int above_;
};

}  // namespace shardtensor::tools
