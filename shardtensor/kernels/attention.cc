#include "shardtensor/kernels/attention.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <limits>

#include "shardtensor/kernels/algebra.h"
#include "shardtensor/kernels/cpu/threads.h"
#include "shardtensor/kernels/device_kernels.h"
#include "shardtensor/kernels/elementwise.h"
#include "shardtensor/kernels/reduce.h"
#include "shardtensor/kernels/tiles.h"

namespace shardtensor::internal {
namespace {

using enum Function;

// The CPU's sizes let a tile of scores stay in a core's cache.
constexpr int64_t kCpuRowsPerThread = 512;
constexpr int64_t kCpuColumns = 256;
constexpr int64_t kGpuRows = 16384;
constexpr int64_t kGpuColumns = 2048;

Tensor transposed_matrices(const Tensor& matrices) { return matrices.transpose(-1, -2); }

// A score tile is one box of the matrix of scores.
class ScoreTile {
 public:
  ScoreTile(const AttentionBlock& attention_block, const Box& box)
      : attention_block_(attention_block), box_(box), last_(box.shape.size() - 1) {}

  // These select the tile's rows from a tensor that has one row for each query, or for each key.
  Tensor by_query(const Tensor& tensor) const { return rows_of(tensor, last_ - 1); }
  Tensor by_key(const Tensor& tensor) const { return rows_of(tensor, last_); }
  const Box& box() const { return box_; }

  Tensor allocate() const {
    return Tensor::empty(box_.shape, attention_block_.queries.dtype(),
                         attention_block_.queries.device());
  }

  // Computes the scores, with minus infinity where a query does not see a key.
  Tensor scores() const {
    Tensor scores = allocate();
    const DType dtype = scores.dtype();
    multiply_into(scores, by_query(attention_block_.queries),
                  transposed_matrices(by_key(attention_block_.keys)),
                  {.scale = attention_block_.scale});
    if (attention_block_.mask.defined()) {
      const Tensor mask = slice_broadcast(attention_block_.mask, box_);
      mask.dtype() == DType::kBool ? apply(kWhere, dtype, scores, {mask, scores, -HUGE_VAL})
                                   : apply(kAddMask, dtype, scores, {scores, mask});
    }
    if (!attention_block_.diagonal) return scores;
    const int64_t diagonal =
        *attention_block_.diagonal + box_.offset[last_ - 1] - box_.offset[last_];
    const int64_t rows = std::min(box_.shape[last_] - 1 - diagonal, box_.shape[last_ - 1]);
    if (rows <= 0) return scores;
    const Tensor crossed = scores.slice(-2, 0, rows);
    const Tensor ahead = indices({rows, box_.shape[last_]}, 0, {-1, 1}, scores.device());
    apply(kWhere, dtype, crossed,
          {applied(kLessEqual, DType::kInt64, {ahead, diagonal}), crossed, -HUGE_VAL});
    return scores;
  }

 private:
  Tensor rows_of(const Tensor& tensor, int dim) const {
    return tensor.slice(
        {with_extent(with_extent(box_.offset, last_ - 1, box_.offset[dim]), last_, 0),
         with_extent(with_extent(box_.shape, last_ - 1, box_.shape[dim]), last_,
                     tensor.shape()[last_])});
  }

  const AttentionBlock& attention_block_;
  Box box_;
  int last_;
};

// Calls `fn` on each tile of the scores, without the queries that see none of the tile's keys.
void for_each_score_tile(const AttentionBlock& attention_block,
                         absl::FunctionRef<void(const ScoreTile&)> fn) {
  const int last = attention_block.queries.ndim() - 1;
  const Shape shape =
      with_extent(attention_block.queries.shape(), last, attention_block.keys.shape()[last - 1]);
  const bool is_cpu = attention_block.queries.device().is_cpu();
  const int64_t least_columns = is_cpu ? kCpuColumns : kGpuColumns;
  const int64_t rows = is_cpu ? kCpuRowsPerThread : kGpuRows;
  // Few queries make wide tiles, so that a tile still has enough work to be worth its calls.
  const int64_t queries = std::max<int64_t>(with_extent(shape, last, 1).numel(), 1);
  const int64_t columns = least_columns * std::max<int64_t>(rows / queries, 1);
  const int64_t scores = rows * least_columns * (is_cpu ? kernel_threads() : 1);
  const Shape tile = run_within(with_extent(shape, last, std::min(shape[last], columns)), scores);
  for_each_tile_of(whole(shape), tile, [&](Box box) {
    const int64_t hidden_rows =
        attention_block.diagonal
            ? box.offset[last] - *attention_block.diagonal - box.offset[last - 1]
            : 0;
    if (hidden_rows >= box.shape[last - 1]) return;
    box.offset[last - 1] += std::max<int64_t>(hidden_rows, 0);
    box.shape[last - 1] -= std::max<int64_t>(hidden_rows, 0);
    fn(ScoreTile(attention_block, box));
  });
}

// Reduces each row. The result has the last extent 1, and the widest dtype of the terms.
Tensor row_totals(ReduceOp op, const Tensor& terms) {
  Tensor totals = fresh_totals(op, with_extent(terms.shape(), terms.ndim() - 1, 1), terms.dtype(),
                               terms.device());
  reduce_into(op, totals, terms);
  return totals;
}

void exponentiate(const Tensor& values, const Tensor& row_max) {
  apply(kSubtract, values.dtype(), values, {values, row_max});
  apply(kExp, values.dtype(), values, {values});
}

// Turns the scores into exponentials relative to the new row maxima, and rescales the running
// totals and sums to those maxima.
void update_softmax(const Tensor& scores, const RunningSoftmax& softmax) {
  if (const auto fused = kernels_for(scores.device()).update_softmax)
    return fused(scores, softmax.row_max, softmax.totals, softmax.sums);
  const DType dtype = scores.dtype();
  softmax.rescale(applied(kMaximum, dtype, {softmax.row_max, row_totals(ReduceOp::kMax, scores)}));
  exponentiate(scores, softmax.row_max);
  apply(kAdd, dtype, softmax.totals, {softmax.totals, row_totals(ReduceOp::kSum, scores)});
}

// A hidden key has the weight 0, which a matrix product turns into NaN if it meets NaN or an
// infinity. Such values are rare, so only a block that has some takes the slower path that avoids
// them.

bool hides_keys(const AttentionBlock& attention_block) {
  return attention_block.mask.defined() ||
         (attention_block.diagonal &&
          *attention_block.diagonal <
              attention_block.keys.shape()[attention_block.keys.ndim() - 2] - 1);
}

// Returns whether all values are finite, though float64 values whose sum overflows also give false.
// This waits for a GPU.
bool are_finite(std::initializer_list<Tensor> tensors) {
  const Tensor& first = *tensors.begin();
  const Tensor total =
      fresh_totals(ReduceOp::kSum, Shape::filled(first.ndim(), 1), first.dtype(), first.device());
  for (const Tensor& tensor : tensors) reduce_into(ReduceOp::kSum, total, tensor);
  return std::isfinite(total.to_vector<double>()[0]);
}

// Returns the values with 0 in place of each that is not finite.
Tensor finite_part(const Tensor& values) {
  return applied(kWhere, values.dtype(), {applied(kIsFinite, values.dtype(), {values}), values, 0});
}

// Returns a mask that is true where a query sees a key.
Tensor visibility_of(const Tensor& scores) {
  return applied(kNotEqual, scores.dtype(), {scores, -HUGE_VAL});
}

// Adds `weights` times `rows` to `out`. A row that is not finite affects only the results that see
// it.
void add_visible_product(const Tensor& out, const Tensor& weights, const Tensor& is_visible,
                         const Tensor& rows) {
  const DType dtype = out.dtype();
  multiply_into(out, weights, finite_part(rows), {.accumulates = true});
  const Tensor links = is_visible.astype(dtype);
  const Tensor counts = Tensor::empty(out.shape(), dtype, out.device());
  // NaN counts as both infinities, since it is their sum.
  for (const double infinity : {HUGE_VAL, -HUGE_VAL}) {
    const Tensor is_infinite =
        applied(kOr, DType::kBool,
                {applied(kEqual, dtype, {rows, infinity}), applied(kIsNan, dtype, {rows})});
    multiply_into(counts, links, is_infinite.astype(dtype));
    apply(kAdd, dtype, out, {out, applied(kGate, dtype, {counts, infinity})});
  }
}

void attend_by_tiles(const AttentionBlock& attention_block, const RunningSoftmax& softmax,
                     bool guards_hidden) {
  for_each_score_tile(attention_block, [&](const ScoreTile& score_tile) {
    const Tensor scores = score_tile.scores();
    const Tensor is_visible = guards_hidden ? visibility_of(scores) : Tensor();
    const Tensor sums = score_tile.by_query(softmax.sums);
    const Tensor values = score_tile.by_key(attention_block.values);
    update_softmax(
        scores, {score_tile.by_query(softmax.row_max), score_tile.by_query(softmax.totals), sums});
    guards_hidden ? add_visible_product(sums, scores, is_visible, values)
                  : multiply_into(sums, scores, values, {.accumulates = true});
  });
}

}  // namespace

RunningSoftmax RunningSoftmax::into(const Tensor& sums) {
  const Shape shape = with_extent(sums.shape(), sums.ndim() - 1, 1);
  RunningSoftmax softmax = {Tensor::empty(shape, sums.dtype(), sums.device()),
                            Tensor::empty(shape, sums.dtype(), sums.device()), sums};
  softmax.reset();
  return softmax;
}

void RunningSoftmax::reset() const {
  row_max.fill(sums.dtype() == DType::kFloat32 ? std::numeric_limits<float>::lowest()
                                               : std::numeric_limits<double>::lowest());
  totals.fill(0);
  sums.fill(0);
}

void RunningSoftmax::rescale(const Tensor& new_max) const {
  const DType dtype = sums.dtype();
  const Tensor factors = row_max.clone();
  exponentiate(factors, new_max);
  apply(kMultiply, dtype, sums, {sums, factors});
  apply(kMultiply, dtype, totals, {totals, factors});
  row_max.copy_from(new_max);
}

void RunningSoftmax::merge(const RunningSoftmax& other) const {
  const DType dtype = sums.dtype();
  rescale(applied(kMaximum, dtype, {row_max, other.row_max}));
  other.rescale(row_max);
  apply(kAdd, dtype, sums, {sums, other.sums});
  apply(kAdd, dtype, totals, {totals, other.totals});
}

void RunningSoftmax::finish() const {
  const DType dtype = sums.dtype();
  apply(kWhere, dtype, totals,
        {applied(kEqual, dtype, {totals, 0}), 0, applied(kDivide, dtype, {1, totals})});
  apply(kMultiply, dtype, sums, {sums, totals});
}

void attend(const AttentionBlock& attention_block, const RunningSoftmax& softmax) {
  if (!hides_keys(attention_block))
    return attend_by_tiles(attention_block, softmax, /*guards_hidden=*/false);
  if (attention_block.values.numel() <= 4 * softmax.sums.numel())
    return attend_by_tiles(attention_block, softmax, !are_finite({attention_block.values}));
  // With few queries, it is quicker to look at the outcome than at the values.
  const std::array before = {softmax.row_max.clone(), softmax.totals.clone(), softmax.sums.clone()};
  attend_by_tiles(attention_block, softmax, /*guards_hidden=*/false);
  if (are_finite({softmax.sums})) return;
  softmax.row_max.copy_from(before[0]);
  softmax.totals.copy_from(before[1]);
  softmax.sums.copy_from(before[2]);
  attend_by_tiles(attention_block, softmax, /*guards_hidden=*/true);
}

// The weights are not divided by their totals; the gradient is scaled instead. The logarithm of a
// total would be lost beside the maximum of a row that is masked by a large number.
SoftmaxGradient SoftmaxGradient::of(const RunningSoftmax& softmax, const Tensor& gradient) {
  const DType dtype = gradient.dtype();
  const Tensor scaled = Tensor::empty(gradient.shape(), dtype, gradient.device());
  apply(kMultiply, dtype, scaled, {gradient, softmax.totals});
  return {
      softmax.row_max, scaled,
      row_totals(ReduceOp::kSum, applied(kMultiply, dtype, {scaled, softmax.sums})).astype(dtype)};
}

void attend_backward(const AttentionBlock& attention_block, const SoftmaxGradient& gradient,
                     const AttentionBlockGradients& into) {
  const Tensor& means = gradient.means;
  const DType dtype = means.dtype();
  const Scaling scaled = {.scale = attention_block.scale, .accumulates = true};
  const bool guards_hidden = hides_keys(attention_block) &&
                             !are_finite({means, attention_block.queries, attention_block.keys});
  // A query or key that is not finite has already made its visible scores NaN or infinite, so it
  // can count as 0 here.
  const auto guarded = [&](const Tensor& rows) { return guards_hidden ? finite_part(rows) : rows; };
  for_each_score_tile(attention_block, [&](const ScoreTile& score_tile) {
    const Tensor weights = score_tile.scores();
    const Tensor is_visible = guards_hidden ? visibility_of(weights) : Tensor();
    const Tensor grad_rows = score_tile.by_query(gradient.scaled);
    exponentiate(weights, score_tile.by_query(gradient.row_max));
    if (guards_hidden) apply(kWhere, dtype, weights, {is_visible, weights, 0});
    if (into.values.defined()) {
      const Tensor sums = score_tile.by_key(into.values);
      guards_hidden
          ? add_visible_product(sums, transposed_matrices(weights), transposed_matrices(is_visible),
                                grad_rows)
          : multiply_into(sums, transposed_matrices(weights), grad_rows, {.accumulates = true});
    }
    const Tensor d_scores = score_tile.allocate();
    multiply_into(d_scores, grad_rows,
                  transposed_matrices(score_tile.by_key(attention_block.values)));
    apply(kSubtract, dtype, d_scores, {d_scores, score_tile.by_query(means)});
    apply(kWeigh, dtype, d_scores, {d_scores, weights});
    if (into.queries.defined())
      multiply_into(score_tile.by_query(into.queries), d_scores,
                    guarded(score_tile.by_key(attention_block.keys)), scaled);
    if (into.keys.defined())
      multiply_into(score_tile.by_key(into.keys), transposed_matrices(d_scores),
                    guarded(score_tile.by_query(attention_block.queries)), scaled);
    if (into.mask.defined())
      reduce_into(ReduceOp::kSum, slice_broadcast(into.mask, score_tile.box()), d_scores);
  });
}

}  // namespace shardtensor::internal
