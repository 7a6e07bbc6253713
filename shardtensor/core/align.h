#pragma once

// These functions bring operands to the layouts that an operator needs. They run inside an
// `OperatorCall`, and respect `no_communication`.

#include <absl/functional/function_ref.h>

#include "shardtensor/core/redistribution.h"
#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/core/solved_layouts.h"

namespace shardtensor::internal {

/// Returns `x` under `spec`, for reading only. The result is `x` itself if it has that spec, a view
/// if every rank already holds its new shard, and otherwise a copy.
ShardTensor reshard_if_needed(const ShardTensor& x, const ShardSpec& spec);

/// Returns the value of `x` under the cheapest spec that is not `Partial`, for reading only.
inline ShardTensor reduced_if_partial(const ShardTensor& x) {
  return reshard_if_needed(x, resolved_spec(x));
}

/// Returns `x`, replicated if it has one element, so that `item` works on any layout.
ShardTensor replicated_if_single(const ShardTensor& x);

/// Returns `x` in new storage, under a spec whose shape it broadcasts to, and converted to `dtype`.
ShardTensor copy_as(const ShardTensor& x, const ShardSpec& spec, DType dtype);

/// Returns `x` broadcast to `spec`, without repeating it in memory. Nothing may write to the
/// result.
ShardTensor expand_to(const ShardTensor& x, const ShardSpec& spec);

// The functions below have no derivatives, and are for use in `Primitive::evaluate`.

/// Returns the spec for a tensor of `shape` under which each rank holds what broadcasts to its
/// shard of `result`.
ShardSpec spec_for(const Shape& shape, const ShardSpec& result);

/// Returns this rank's part of `x` that broadcasts to its part of `result`.
Tensor local_for(const ShardTensor& x, const ShardSpec& result);

/// Wraps the shard that `make` returns in a tensor. Outside the mesh, `make` is not called.
ShardTensor from_part(const ShardSpec& spec, DType dtype, absl::FunctionRef<Tensor()> make);

/// Sets `target`, of any layout, to `value`, which broadcasts to it and may overlap it.
void write(const ShardTensor& target, const ShardTensor& value);

/// Sets `target` to a `value` of the same shape and dtype, which lies on the ranks of the same mesh
/// in any order.
void write(const ShardTensor& target, ShardView value);

}  // namespace shardtensor::internal
