#pragma once

#include <vector>

#include "shardtensor/core/shard_tensor.h"

namespace shardtensor {

/// Scatters the `tensor` of world rank `src` over `mesh`. What other ranks pass as `tensor` is
/// ignored, and `src` need not be a member. The tensor is on the CPU or on the mesh's device.
///
/// Each rank receives only its own piece, into compact storage of its own: on `src` too, nothing is
/// shared with `tensor`.
///
/// Collective over the whole world, so that ranks outside the mesh learn the shape; on a sub-mesh
/// from `mesh[name]`, over its members. Bad arguments throw on all of them.
ShardTensor scatter_tensor(const Tensor& tensor, int src, const DeviceMesh& mesh,
                           std::vector<Placement> placements, const Cuts& cuts = {});

}  // namespace shardtensor
