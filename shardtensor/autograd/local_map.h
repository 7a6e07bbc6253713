#pragma once

#include <optional>

#include "shardtensor/autograd/checkpoint.h"
#include "shardtensor/ops/operand.h"

namespace shardtensor {

struct LocalMapOptions {
  /// These are the spec and dtype of the result. By default, they are those of the first input.
  std::optional<ShardSpec> spec = {};
  std::optional<DType> dtype = {};
  /// This exchanges the halos of the inputs that have one, and passes their parts with the ghost
  /// cells.
  bool with_halo = false;
};

/// Runs `fn` on each member's parts of the `inputs`, as tensors on a mesh of that rank alone, and
/// makes what it returns the rank's part of the result. Gradients flow through `fn`, which may
/// differ between ranks, and back through the halos.
///
/// A `Partial` input is reduced first, which is collective. Along an axis that shards an input, the
/// result is `Shard` or `Partial`; along one that replicates it, all ranks have to return the same.
ShardTensor local_map(const TensorFunction& fn, const Operands& inputs,
                      const LocalMapOptions& options = {});

}  // namespace shardtensor
