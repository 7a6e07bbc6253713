#pragma once

#include <absl/functional/function_ref.h>

#include <vector>

#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/mesh/mesh_state.h"

namespace shardtensor::internal {

/// Brings each rank all the keys and values of its batch and heads, a block at a time. In step s, a
/// rank reads the piece that is s before its own in the ring. Blocks come straight from their
/// holder, so a rank is not sent those that causality hides from it, and gradients go straight
/// back.
class RingAttentionSchedule {
 public:
  struct KeyBlock {
    /// The box leaves out the width. It counts within the rank's shard, except that the keys'
    /// indices are global.
    Box box;
    Tensor keys;
    Tensor values;
    /// The visitor adds to these. Both are defined, or neither is.
    Tensor key_gradient = {};
    Tensor value_gradient = {};
  };

  /// Both specs have the shape [..., count, width]. The axes that shard the keys' count shard that
  /// of the queries, and the dimensions before are sharded by the same axes.
  RingAttentionSchedule(ShardSpec queries, ShardSpec keys, bool is_causal);

  /// Calls `fn` on this rank's own block, whose box is not needed, and then on each of the others
  /// while the next is on its way. Collective, and heeds `no_communication`.
  void visit(KeyBlock own, absl::FunctionRef<void(const KeyBlock&)> fn) const;

 private:
  std::vector<Box> chunks_for(int64_t bytes_per_key) const;

  ShardSpec queries_;
  ShardSpec keys_;
  bool is_causal_;
  int dim_;  // This is the dimension of the keys' count.
};

}  // namespace shardtensor::internal
