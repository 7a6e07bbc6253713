// These operators count values, and so have results of a size that depends on them.

#include <algorithm>

#include "shardtensor/collectives/metadata.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/kernels/reduce.h"
#include "shardtensor/mesh/mesh_state.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/indexing.h"
#include "shardtensor/ops/indexing/index_lists.h"
#include "shardtensor/ops/ordering.h"
#include "shardtensor/ops/ordering/lines.h"
#include "shardtensor/ops/ranges.h"
#include "shardtensor/ops/shapes.h"

namespace shardtensor {

using namespace internal;

namespace {

// Works as `compress` does on a list, and gives the result the default cuts.
ShardTensor compress_evenly(const ShardTensor& mask, const ShardTensor& list) {
  const ShardTensor kept = compress(mask, list);
  return reshard_if_needed(kept, SpecBuilder(kept.spec()).resize(0, kept.shape()[0]).spec());
}

// Returns the number of bins that the int64 list `bins` needs. It throws on every rank if that is
// unreasonable, and shows the value as one of the dtype `given`.
int64_t checked_bin_count(const ShardTensor& bins, DType given, int64_t minlength) {
  struct BinRange {
    int64_t lowest = 0;
    int64_t highest = -1;
  };
  const auto own_extreme = [&](ReduceOp op) {
    const Tensor total = fresh_totals(op, {1}, DType::kInt64, bins.device());
    reduce_into(op, total, bins.local());
    return total.item<int64_t>();
  };
  BinRange range;
  if (!bins.local_box().empty()) range = {own_extreme(ReduceOp::kMin), own_extreme(ReduceOp::kMax)};
  ProcessGroup& group = bins.mesh().state().require_metadata_group(operation());
  for (const BinRange& other : gather_values(group, operation(), range))
    range = {std::min(range.lowest, other.lowest), std::max(range.highest, other.highest)};

  if (range.lowest < 0 && given != DType::kUInt64)
    throw_invalid_argument("the value %d is negative; bins are counted from 0", range.lowest);
  const int64_t most = std::max({int64_t{1} << 27, 16 * bins.shape()[0], minlength});
  if (range.lowest < 0 || range.highest >= most) {
    throw_invalid_argument(
        "the value %s would need more than %d bins; count such values with unique, or ask for that "
        "many bins with minlength",
        index_text(range.lowest < 0 ? range.lowest : range.highest, given), most);
  }
  return std::max(range.highest + 1, minlength);
}

// Few bins are replicated, so that each rank counts its own values and only the counts travel.
ShardSpec spec_of_bins(const ShardSpec& values, int64_t count) {
  constexpr int64_t kFewBins = 4096;
  SpecBuilder builder(values);
  const int64_t share = builder.shape[0] / builder.pieces(0);
  builder.resize(0, count);
  if (count <= std::max(kFewBins, share / 2)) builder.unshard(0, Replicate());
  return builder.spec();
}

}  // namespace

UniqueResult unique(const ShardTensor& x, const UniqueOptions& options) {
  const OperatorCall call("unique", x);
  require_ordered(x.dtype());
  const ShardTensor elements = reduced_if_partial(x);
  const ShardTensor sorted = sort(x.ndim() == 1 ? elements : flatten(elements));
  const ShardTensor places = arange(sorted.spec());
  const ShardTensor before = roll(sorted.detach(), 1, 0);
  // Whatever follows a NaN is another one.
  const ShardTensor is_first = ((sorted.detach() != before) & ~isnan(before)) | (places == 0);
  UniqueResult result = {.values = compress_evenly(is_first, sorted)};
  if (options.counts) {
    const ShardTensor starts = compress_evenly(is_first, places);
    const ShardTensor next = roll(starts, -1, 0);
    result.counts = where(next == 0, x.shape().numel(), next) - starts;
  }
  if (options.inverse) result.inverse = searchsorted(result.values, elements);
  return result;
}

ShardTensor bincount(const ShardTensor& x, const BincountOptions& options) {
  std::vector<ShardTensor> operands = {x};
  const bool has_weights = options.weights.defined();
  if (has_weights) operands.push_back(options.weights);
  const OperatorCall call("bincount", operands);
  if (x.ndim() != 1 || is_inexact(x.dtype()))
    throw_invalid_argument("the values have to be one-dimensional, and integers or bools");
  if (has_weights && (options.weights.shape() != x.shape() || is_complex(options.weights.dtype())))
    throw_invalid_argument("the weights have to be real, and of the shape %s",
                           to_string(x.shape()));
  if (options.minlength < 0)
    throw_invalid_argument("minlength is %d, and has to be 0 or more", options.minlength);
  const ShardSpec spec = common_spec(operands);
  const ShardTensor bins = converted_to(reshard_if_needed(x, spec), DType::kInt64);
  const int64_t count = checked_bin_count(bins, x.dtype(), options.minlength);
  const ShardTensor terms = has_weights
                                ? converted_to(reshard_if_needed(options.weights, spec), kWide)
                                : full(spec, 1, DType::kInt64);
  return index_add(zeros(spec_of_bins(spec, count), terms.dtype()), 0, bins, terms);
}

std::vector<ShardTensor> nonzero(const ShardTensor& x) {
  const OperatorCall call("nonzero", x);
  if (x.ndim() == 0) throw_invalid_argument("the tensor has no dimension; unsqueeze it first");
  const ShardTensor mask = flatten(x.detach() != 0);
  std::vector<ShardTensor> indices(x.ndim());
  indices[0] = compress(mask, arange(mask.spec()));
  for (int dim = x.ndim() - 1; dim > 0; --dim) {
    const ShardTensor quotient = floor_divide(indices[0], x.shape()[dim]);
    indices[dim] = indices[0] - quotient * x.shape()[dim];
    indices[0] = quotient;
  }
  return indices;
}

}  // namespace shardtensor
