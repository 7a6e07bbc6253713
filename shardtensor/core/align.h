#pragma once

// Bringing operands to where an operator needs them. All of it runs inside an `OperatorCall`, and
// heeds `no_communication`.

#include <absl/functional/function_ref.h>

#include "shardtensor/core/redistribution.h"
#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/core/solved_layouts.h"

namespace shardtensor::internal {

/// `x` under `spec`, for reading. It is `x` itself if that has the spec, a view where every rank
/// holds its new part already, and else a copy.
ShardTensor reshard_if_needed(const ShardTensor& x, const ShardSpec& spec);

/// `x` in new storage, under a spec whose shape it broadcasts to, and converted to `dtype`.
ShardTensor copy_as(const ShardTensor& x, const ShardSpec& spec, DType dtype);

/// `x`, broadcast to `spec` without repeating it in memory. Nothing may write to it.
ShardTensor expand_to(const ShardTensor& x, const ShardSpec& spec);

// The rest have no derivatives, and are for use in `Primitive::evaluate`.

/// The spec under which each rank has, of a tensor of `shape`, what broadcasts to its part of
/// `result`.
ShardSpec spec_for(const Shape& shape, const ShardSpec& result);

/// This rank's part of `x` that broadcasts to its part of `result`.
Tensor local_for(const ShardTensor& x, const ShardSpec& result);

/// A tensor around a part that a kernel has made. Outside the mesh, `make` is not called.
ShardTensor from_part(const ShardSpec& spec, DType dtype, absl::FunctionRef<Tensor()> make);

/// Sets `target`, of any layout, to `value`, which broadcasts to it and may overlap it.
void write(const ShardTensor& target, const ShardTensor& value);

/// Likewise from one of the same shape and dtype, on the mesh's ranks in any order.
void write(const ShardTensor& target, ShardView value);

}  // namespace shardtensor::internal
