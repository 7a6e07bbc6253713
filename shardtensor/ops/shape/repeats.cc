// This file defines the operators that repeat elements.

#include <algorithm>

#include "shardtensor/core/align.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/view.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/indexing/index_lists.h"
#include "shardtensor/ops/indexing/row_selection.h"
#include "shardtensor/ops/shapes.h"

namespace shardtensor {

using namespace internal;

namespace {

int64_t repeated_extent(int64_t extent, int64_t count) {
  if (count < 0) throw_invalid_argument("the count %d has to be 0 or more", count);
  int64_t product = 0;
  if (__builtin_mul_overflow(extent, count, &product))
    throw_invalid_argument("%d times the extent %d overflows int64", count, extent);
  return product;
}

// Describes `x` with new dimensions among its own, along which it is repeated.
class Repetition {
 public:
  explicit Repetition(const ShardTensor& x) : x_(x) {}

  void add_own(int dim) { add(dim, x_.shape()[dim]); }
  void add_new(int64_t count) {
    if (count != 1) add(SpecBuilder::kNew, count);
  }

  // The repeats take no memory until they are merged into `shape`.
  ShardTensor merged_into(const Shape& shape) const {
    check_shape(operation(), shape);
    const ShardTensor view =
        apply_view(reduced_if_partial(x_), View(x_.shape()).rearrange(sources_));
    SpecBuilder builder(view.spec());
    builder.shape = extents_;
    return reshape(expand_to(view, builder.spec()), shape);
  }

 private:
  void add(int source, int64_t extent) {
    if (extents_.size() == kMaxDims)
      throw_invalid_argument(
          "each repeated dimension counts twice, and a tensor has at most %d; flatten some first",
          kMaxDims);
    sources_.push_back(source);
    extents_.push_back(extent);
  }

  ShardTensor x_;
  std::vector<int> sources_;
  Shape extents_;
};

ShardTensor repeated_evenly(const ShardTensor& x, int64_t count, int dim) {
  Shape shape = x.shape();
  shape[dim] = repeated_extent(shape[dim], count);
  Repetition repetition(x);
  for (int own = 0; own < x.ndim(); ++own) {
    repetition.add_own(own);
    if (own == dim) repetition.add_new(count);
  }
  return repetition.merged_into(shape);
}

// Holds the sum and the least of the counts of some slices. The sum stops at the greatest int64.
struct CountSummary {
  void add(const CountSummary& other) {
    if (__builtin_add_overflow(total, other.total, &total)) total = INT64_MAX;
    least = std::min(least, other.least);
  }

  int64_t total = 0;
  int64_t least = 0;
};

ShardTensor repeated_by_list(const ShardTensor& x, const ShardTensor& counts, int dim) {
  const ShardSpec source = resolved_spec(x);
  const ShardSpec list = list_spec(source, dim);
  if (is_inexact(counts.dtype()) || counts.dtype() == DType::kBool ||
      !broadcasts_to(counts.shape(), list.shape()))
    throw_invalid_argument("the counts have to be integers, and of the shape [%d], [1] or []",
                           x.shape()[dim]);
  const std::vector<int64_t> own_counts = own_indices(expand_to(counts, list), list);
  CountSummary own;
  for (const int64_t count : own_counts) own.add({std::max<int64_t>(count, 0), count});
  CountSummary overall;
  std::vector<int64_t> lengths;
  lengths.reserve(list.layout().pieces(0));
  for (const CountSummary& piece : gather_by_piece(list, 0, own)) {
    overall.add(piece);
    lengths.push_back(piece.total);
  }
  if (overall.least < 0)
    throw_invalid_argument("the count %s has to be 0 or more, and fit int64",
                           index_text(overall.least, counts.dtype()));
  if (overall.total == INT64_MAX) throw_invalid_argument("the sum of the counts overflows int64");
  check_shape(operation(), with_extent(x.shape(), dim, overall.total),
              std::max<int64_t>(sizeof(int64_t), item_size(x.dtype())));
  const ShardSpec result = SpecBuilder(source).resize(dim, overall.total, lengths).spec();

  std::vector<int64_t> rows;
  rows.reserve(own.total);
  for (int64_t row = 0; row < std::ssize(own_counts); ++row)
    rows.insert(rows.end(), own_counts[row], row);
  return take_selected({.source = source,
                        .result = result,
                        .dim = dim,
                        .routes = std::make_shared<RowRoutes>(std::move(rows)),
                        .may_repeat_rows = true,
                        .lineage = lineage_of(counts)},
                       x);
}

ShardTensor repeated_slices(const Operand& x, const Operand& counts, std::optional<int> dim) {
  const Scalar* number = counts.number();
  const std::vector<ShardTensor> operands =
      on_one_mesh("repeat", number != nullptr ? Operands{x} : Operands{x, counts});
  const OperatorCall call("repeat", operands);
  const ShardTensor values = dim ? operands[0] : flatten(operands[0]);
  const int along = checked_dim(dim.value_or(0), values.ndim());
  return number != nullptr ? repeated_evenly(values, number->to<int64_t>(call.name()), along)
                           : repeated_by_list(values, operands[1], along);
}

}  // namespace

ShardTensor tile(const Operand& x, const Shape& counts) {
  const ShardTensor& input = only_tensor("tile", x);
  const OperatorCall call("tile", input);
  Repetition repetition(input);
  Shape shape;
  for (int from_end = std::max(input.ndim(), counts.size()); from_end > 0; --from_end) {
    const int dim = input.ndim() - from_end;
    const int64_t count = from_end <= counts.size() ? counts[counts.size() - from_end] : 1;
    shape.push_back(repeated_extent(dim >= 0 ? input.shape()[dim] : 1, count));
    repetition.add_new(count);
    if (dim >= 0) repetition.add_own(dim);
  }
  return repetition.merged_into(shape);
}

ShardTensor repeat(const Operand& x, const Operand& counts, int dim) {
  return repeated_slices(x, counts, dim);
}

ShardTensor repeat(const Operand& x, const Operand& counts) {
  return repeated_slices(x, counts, std::nullopt);
}

std::vector<ShardTensor> broadcast_arrays(const Operands& tensors) {
  const std::vector<ShardTensor> parts = on_one_mesh("broadcast_arrays", tensors);
  const ShardSpec spec = [&] {
    const OperatorCall call("broadcast_arrays", parts);
    return common_spec(parts);
  }();
  std::vector<ShardTensor> results;
  results.reserve(parts.size());
  for (const ShardTensor& part : parts) {
    // A call marks its result as a copy of its first operand, so each tensor needs its own.
    const OperatorCall call("broadcast_arrays", part);
    results.push_back(call.in_place_of_view(copy_as(part, spec, part.dtype())));
  }
  return results;
}

std::vector<ShardTensor> meshgrid(const Operands& coordinates, GridIndexing indexing) {
  const std::vector<ShardTensor> lines = on_one_mesh("meshgrid", coordinates);
  const OperatorCall call("meshgrid", lines);
  if (lines.size() > kMaxDims)
    throw_invalid_argument("a tensor has at most %d dimensions", kMaxDims);
  const bool swaps = indexing == GridIndexing::kXy && lines.size() > 1;
  std::vector<ShardTensor> views;
  views.reserve(lines.size());
  for (size_t index = 0; index < lines.size(); ++index) {
    const ShardTensor& line = lines[index];
    if (line.ndim() != 1)
      throw_invalid_argument("coordinate %d has the shape %s, and has to have one dimension", index,
                             to_string(line.shape()));
    std::vector<int> sources(lines.size(), SpecBuilder::kNew);
    sources[swaps && index < 2 ? 1 - index : index] = 0;
    views.push_back(apply_view(line, View(line.shape()).rearrange(sources)));
  }
  return broadcast_arrays(views);
}

}  // namespace shardtensor
