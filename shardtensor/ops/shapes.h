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
/// Moves the `source` dimensions to the `destination` places. The others keep their order.
ShardTensor moveaxis(const ShardTensor& x, const Dims& source, const Dims& destination);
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
/// Broadcasts the tensors against each other. The results have one spec, and keep their dtypes.
std::vector<ShardTensor> broadcast_arrays(const Operands& tensors);

/// Says along which dimension of a grid each coordinate varies.
enum class GridIndexing : uint8_t {
  kXy,  ///< The first two coordinates swap dimensions, as is NumPy's default.
  kIj,  ///< Coordinate i varies along dimension i, as is PyTorch's default.
};

/// Repeats one-dimensional coordinates over the grid that they span. The results have one spec,
/// which is sharded along the dimensions of coordinates that are, and keep their dtypes.
std::vector<ShardTensor> meshgrid(const Operands& coordinates,
                                  GridIndexing indexing = GridIndexing::kXy);

/// Joins `counts[i]` copies of `x` along dimension i. If the two differ in their numbers of
/// dimensions, the shorter gets leading ones.
ShardTensor tile(const Operand& x, const Shape& counts);
inline ShardTensor tile(const Operand& x, int64_t count) { return tile(x, Shape{count}); }
/// Repeats each slice along `dim`, on the rank that has it. `counts` is an integer, or a tensor of
/// them with one for each slice or one for all. With a tensor, the call is collective over the
/// whole world, as `compress` is, so that ranks outside the mesh learn the result's size.
ShardTensor repeat(const Operand& x, const Operand& counts, int dim);
/// Repeats each element of `flatten(x)`.
ShardTensor repeat(const Operand& x, const Operand& counts);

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

// The next operators keep the cuts of `x`.
/// Without `dims`, it rolls the elements in row-major order. One shift serves for all `dims`.
ShardTensor roll(const ShardTensor& x, const Shape& shifts, const Dims& dims = {});
inline ShardTensor roll(const ShardTensor& x, int64_t shift, const Dims& dims = {}) {
  return roll(x, Shape{shift}, dims);
}
ShardTensor flip(const ShardTensor& x, const Dims& dims = {});
/// Rolls the zero frequency of a spectrum to the middle of each of `dims`.
ShardTensor fftshift(const Operand& x, const Dims& dims = {});
/// Undoes `fftshift`, from which it differs for an odd extent.
ShardTensor ifftshift(const Operand& x, const Dims& dims = {});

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
