#pragma once

#include <vector>

#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/mesh/halo_options.h"

namespace shardtensor {

// Each form makes the ranks' `local` tensors the shards of one tensor, without copying them. On the
// mesh's members, `local` is on the mesh's device. Replicas must be equal; only the form that
// infers the shape checks this, and throws `kMismatch` if they are not.

/// Infers the global shape and the cuts from all the local shapes.
///
/// Collective over the whole world, so that ranks outside the mesh, whose `local` is ignored, learn
/// the shape; on a sub-mesh from `mesh[name]`, over its members. Shapes or dtypes that do not fit
/// together throw on all of them.
ShardTensor from_local(const Tensor& local, const DeviceMesh& mesh,
                       std::vector<Placement> placements);

/// Wraps `local` without communicating. Throws if `local` does not have the shape of this rank's
/// box; unless that happens on every member, the others throw in their next collective call.
/// Outside the mesh, only the dtype of `local` counts.
ShardTensor from_local(const Tensor& local, const ShardSpec& spec);

/// Works like `from_local(local, spec)`, with the default cuts of `global_shape`.
ShardTensor from_local(const Tensor& local, const DeviceMesh& mesh,
                       std::vector<Placement> placements, const Shape& global_shape);

/// Works like `from_local(local, spec)`, for an array that already has ghost cells of
/// `options.width` around this rank's box. The array becomes the result's `local_with_halo()`;
/// nothing is written to it before the first exchange. With no `options.boundary`, all edges are
/// `Keep()`.
ShardTensor from_local_with_halo(const Tensor& padded, const ShardSpec& spec, HaloOptions options);

}  // namespace shardtensor
