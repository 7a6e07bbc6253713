#pragma once

// Dimensions and indices count from the end if negative. All of these operators work along sharded
// dimensions, and leave their results sharded.

#include <limits>

#include "shardtensor/mesh/halo_options.h"
#include "shardtensor/ops/operand.h"

namespace shardtensor {

// The operators in this first group always share the storage of `x`, and never communicate.

/// As a `stop`, this value lies beyond the end of any dimension.
inline constexpr int64_t kEnd = std::numeric_limits<int64_t>::max();

/// As in Python, bounds are clamped. `step` is positive. Each rank keeps what it has of the slice.
ShardTensor slice(const ShardTensor& x, int dim, int64_t start, int64_t stop = kEnd,
                  int64_t step = 1);
/// Reverses the dimensions.
ShardTensor transpose(const ShardTensor& x);
ShardTensor transpose(const ShardTensor& x, int dim0, int dim1);
ShardTensor permute(const ShardTensor& x, const Dims& dims);
/// Drops dimensions of extent 1; by default, all of them. Axes that sharded one become `Partial`.
ShardTensor squeeze(const ShardTensor& x, const Dims& dims = {});
ShardTensor unsqueeze(const ShardTensor& x, int dim);

// The operators below always give new storage, and are collective. Where NumPy would make a view, a
// write to the result throws while `x` is in use, since it would not reach `x`; write to a `clone`
// of it.

/// One extent may be -1.
ShardTensor reshape(const ShardTensor& x, const Shape& shape);
/// Merges the dimensions from `first` to `last`, both included.
ShardTensor flatten(const ShardTensor& x, int first = 0, int last = -1);
ShardTensor broadcast_to(const ShardTensor& x, const Shape& shape);

/// Drops `dim`. Axes that sharded it shard another, or replicate a single element.
ShardTensor select(const ShardTensor& x, int dim, int64_t index);
/// Returns `select(x, dim, i)` for each index i.
std::vector<ShardTensor> unbind(const ShardTensor& x, int dim = 0);
/// Splits `x` into `sections` of one length, or before each of the `indices`.
std::vector<ShardTensor> split(const ShardTensor& x, int64_t sections, int dim = 0);
std::vector<ShardTensor> split(const ShardTensor& x, const std::vector<int64_t>& indices,
                               int dim = 0);
inline std::vector<ShardTensor> split(const ShardTensor& x, std::initializer_list<int64_t> indices,
                                      int dim = 0) {
  return split(x, std::vector(indices), dim);
}
/// `dim` gets the default cuts.
ShardTensor concatenate(const Operands& tensors, int dim = 0);
ShardTensor stack(const Operands& tensors, int dim = 0);

// `roll` and `flip` keep the cuts of `x`.
/// Without `dims`, it rolls the elements in row-major order. One shift serves for all `dims`.
ShardTensor roll(const ShardTensor& x, const Shape& shifts, const Dims& dims = {});
inline ShardTensor roll(const ShardTensor& x, int64_t shift, const Dims& dims = {}) {
  return roll(x, Shape{shift}, dims);
}
ShardTensor flip(const ShardTensor& x, const Dims& dims = {});

/// `width` has one entry per dimension, a number or `{before, after}`, of any size. `edge` is any
/// edge or wall but `Keep()`. The outer pieces grow.
ShardTensor pad(const ShardTensor& x, const PerDimension<int64_t>& width,
                const Edge& edge = Constant());
/// `boundary` has one entry per dimension, an edge or `{before, after}`, as that of a halo has.
ShardTensor pad(const ShardTensor& x, const PerDimension<int64_t>& width,
                const PerDimension<Edge>& boundary);

/// Drops the two dimensions, and appends their diagonal. A positive `offset` is above the main one.
ShardTensor diagonal(const ShardTensor& x, int64_t offset = 0, int dim0 = 0, int dim1 = 1);
/// These zero the elements above (`tril`) or below (`triu`) the diagonal at `offset` in the last
/// two dimensions.
ShardTensor tril(const ShardTensor& x, int64_t offset = 0);
ShardTensor triu(const ShardTensor& x, int64_t offset = 0);

}  // namespace shardtensor
