#pragma once

// Bringing operands to where an operator needs them. All of it runs inside an `OperatorCall`,
// heeds `no_communication`, and records no gradient.

#include <span>
#include <vector>

#include "shardtensor/core/redistribution.h"
#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/planner/sharding_rule.h"

namespace shardtensor::internal {

/// `x` under a spec of its mesh: itself, or a view where every rank holds its new part already, or
/// else a copy.
ShardTensor aligned(const ShardTensor& x, const ShardSpec& spec);

/// The spec under which each rank has, of a tensor of `shape`, what broadcasts to its part of
/// `result`.
ShardSpec spec_for(const Shape& shape, const ShardSpec& result);

/// This rank's part of `x` that broadcasts to its part of `result`.
Tensor local_for(const ShardTensor& x, const ShardSpec& result);

/// `x`, broadcast to `spec` without repeating it in memory. Nothing may write to it.
ShardTensor spread_over(const ShardTensor& x, const ShardSpec& spec);

/// The cheapest spec for an elementwise function of the operands. It is `Partial` only if that
/// `is_linear` and they all are.
ShardSpec common_spec(std::span<const ShardTensor> operands, bool is_linear = false);

/// The cheapest spec for the value of `x` that is not `Partial`, and `x` under it.
ShardSpec resolved_spec(const ShardTensor& x);
inline ShardTensor resolved(const ShardTensor& x) { return aligned(x, resolved_spec(x)); }

/// The specs that a rule's solver picks for the inputs and, last, for the output.
std::vector<ShardSpec> solved_specs(const ShardingRule& rule, std::span<const ShardTensor> inputs);

/// This rank's parts of the inputs under those specs.
struct Arranged {
  std::vector<Tensor> inputs;
  ShardSpec output;
};

Arranged arrange(const ShardingRule& rule, std::span<const ShardTensor> inputs);

/// A tensor around a part that a kernel has made. Outside the mesh, `make` is not called.
ShardTensor from_part(const ShardSpec& spec, DType dtype, absl::FunctionRef<Tensor()> make);

/// Sets `target`, of any layout, to `value`, which broadcasts to it and may overlap it.
void write(const ShardTensor& target, const ShardTensor& value);
/// Likewise from one of the same shape and dtype, on the mesh's ranks in any order.
void write(const ShardTensor& target, ShardView value);

ShardTensor copy_under(const ShardTensor& x, const ShardSpec& spec, DType dtype);

}  // namespace shardtensor::internal
