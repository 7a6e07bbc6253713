#pragma once

// These operators sort, search, count and sample. All are collective, work along sharded dimensions
// without gathering them, and give int64 indices. Only `nonzero` takes complex numbers.

#include <optional>
#include <vector>

#include "shardtensor/ops/operand.h"
#include "shardtensor/ops/random.h"

namespace shardtensor {

struct SortOptions {
  bool descending = false;
};

/// Sorts `x` along `dim`, which gets the default cuts. Equal elements, such as -0.0 and 0.0, keep
/// their order and their bits. NaN comes last in both directions.
ShardTensor sort(const ShardTensor& x, int dim = -1, const SortOptions& options = {});
/// Returns the index along `dim` that each element of `sort(x, dim, options)` has in `x`.
ShardTensor argsort(const ShardTensor& x, int dim = -1, const SortOptions& options = {});

struct TopkOptions {
  /// If this is false, the smallest elements are chosen.
  bool largest = true;
};

struct TopkResult {
  ShardTensor values;
  ShardTensor indices;
};

/// Returns the `k` largest elements along `dim`, largest first, and their indices. NaN counts as
/// larger than every number, and among equal elements the first wins. A rank sends at most `k`
/// candidates of each line.
TopkResult topk(const ShardTensor& x, int64_t k, int dim = -1, const TopkOptions& options = {});

struct SearchsortedOptions {
  /// This puts each value after the elements that equal it, instead of before them.
  bool right = false;
};

/// Returns the index at which each of the `values` would be inserted into `sorted`, whose last
/// dimension is in the ascending order of `sort`. That is not checked. If `sorted` has further
/// dimensions, `values` has the same ones, and each line is searched for its own values.
ShardTensor searchsorted(const Operand& sorted, const Operand& values,
                         const SearchsortedOptions& options = {});

struct MultinomialOptions {
  /// This lets an index be drawn more than once.
  bool replacement = false;
  std::optional<Generator> generator = {};
};

/// Draws `count` indices along the last dimension, in proportion to the `probabilities`, which need
/// not sum to 1. The result has `count` as its last extent, and does not depend on the layout.
///
/// Throws on every member of the mesh if a probability is negative or not finite, or if a line has
/// too few that are positive.
ShardTensor multinomial(const ShardTensor& probabilities, int64_t count,
                        const MultinomialOptions& options = {});

// The size of the remaining results depends on values. Like `masked_select`, these operators are
// collective over the whole world, so that ranks outside the mesh learn it.

struct UniqueOptions {
  bool counts = false;
  bool inverse = false;
};

/// The parts that were not asked for are undefined.
struct UniqueResult {
  ShardTensor values = {};
  /// This says how often each of the values occurs.
  ShardTensor counts = {};
  /// This has the shape of the input, and the index of each of its elements among the values.
  ShardTensor inverse = {};
};

/// Returns the distinct elements of `x` in ascending order, with the default cuts. All NaNs count
/// as one. Each value is the first of its equals in row-major order, which also gets its gradient.
UniqueResult unique(const ShardTensor& x, const UniqueOptions& options = {});

struct BincountOptions {
  /// If these are given, the result is the float64 sum of the weights in each bin.
  ShardTensor weights = {};
  /// The result has at least this many bins.
  int64_t minlength = 0;
};

/// Counts how often each integer from 0 to the largest occurs in the one-dimensional `x`.
///
/// Throws on every rank if a value is negative, or if it would need more bins than all of 2^27,
/// 16 times the length of `x`, and `minlength`.
ShardTensor bincount(const ShardTensor& x, const BincountOptions& options = {});

/// Returns the indices of the elements that are not 0, in row-major order, as one tensor for each
/// dimension of `x`.
std::vector<ShardTensor> nonzero(const ShardTensor& x);

}  // namespace shardtensor
