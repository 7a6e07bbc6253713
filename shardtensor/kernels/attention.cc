#include "shardtensor/kernels/attention.h"

#include <algorithm>
#include <cmath>
#include <limits>

#include "shardtensor/kernels/algebra.h"
#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/cpu/threads.h"
#include "shardtensor/kernels/elementwise.h"
#include "shardtensor/kernels/reduce.h"
#include "shardtensor/kernels/tiles.h"

namespace shardtensor::internal {
namespace {

using enum Function;

// A block of scores stays in a core's cache.
constexpr int64_t kCpuRowsPerThread = 512;
constexpr int64_t kCpuColumns = 256;
constexpr int64_t kGpuRows = 16384;
constexpr int64_t kGpuColumns = 2048;

Tensor turned(const Tensor& matrices) { return matrices.transpose(-1, -2); }

// A box of the scores.
class Block {
 public:
  Block(const Encounter& encounter, const Box& box)
      : encounter_(encounter), box_(box), last_(box.shape.size() - 1) {}

  // The rows that it covers, of a tensor with one for each query or for each key.
  Tensor by_query(const Tensor& tensor) const { return rows_of(tensor, last_ - 1); }
  Tensor by_key(const Tensor& tensor) const { return rows_of(tensor, last_); }
  const Box& box() const { return box_; }

  Tensor room() const {
    return Tensor::empty(box_.shape, encounter_.queries.dtype(), encounter_.queries.device());
  }

  // Minus infinity where a query does not see a key.
  Tensor scores() const {
    Tensor scores = room();
    const DType dtype = scores.dtype();
    multiply_into(scores, by_query(encounter_.queries), turned(by_key(encounter_.keys)),
                  {.scale = encounter_.scale});
    if (encounter_.mask.defined()) {
      const Tensor mask = slice_broadcast(encounter_.mask, box_);
      mask.dtype() == DType::kBool ? apply(kWhere, dtype, scores, {mask, scores, -HUGE_VAL})
                                   : apply(kAdd, dtype, scores, {scores, mask});
    }
    if (!encounter_.diagonal) return scores;
    const int64_t diagonal = *encounter_.diagonal + box_.offset[last_ - 1] - box_.offset[last_];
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

  const Encounter& encounter_;
  Box box_;
  int last_;
};

// Leaves out the queries that see none of a block's keys.
void for_each_block(const Encounter& encounter, absl::FunctionRef<void(const Block&)> fn) {
  const int last = encounter.queries.ndim() - 1;
  const Shape shape =
      with_extent(encounter.queries.shape(), last, encounter.keys.shape()[last - 1]);
  const bool is_cpu = encounter.queries.device().is_cpu();
  const int64_t columns = is_cpu ? kCpuColumns : kGpuColumns;
  const int64_t rows = is_cpu ? kCpuRowsPerThread * kernel_threads() : kGpuRows;
  const Shape tile =
      run_within(with_extent(shape, last, std::min(shape[last], columns)), rows * columns);
  for_each_tile_of(whole(shape), tile, [&](Box box) {
    const int64_t blind =
        encounter.diagonal ? box.offset[last] - *encounter.diagonal - box.offset[last - 1] : 0;
    if (blind >= box.shape[last - 1]) return;
    box.offset[last - 1] += std::max<int64_t>(blind, 0);
    box.shape[last - 1] -= std::max<int64_t>(blind, 0);
    fn(Block(encounter, box));
  });
}

// With the last extent 1, and of a widest dtype.
Tensor row_totals(ReduceOp op, const Tensor& terms) {
  Tensor totals = fresh_totals(op, with_extent(terms.shape(), terms.ndim() - 1, 1), terms.dtype(),
                               terms.device());
  reduce_into(op, totals, terms);
  return totals;
}

void exponentiate(const Tensor& values, const Tensor& peaks) {
  apply(kSubtract, values.dtype(), values, {values, peaks});
  apply(kExp, values.dtype(), values, {values});
}

// Turns the scores into exponentials under the new peaks, and rescales the rest to those.
void take_in(const Tensor& scores, const RunningSoftmax& softmax) {
  if (scores.device().is_cpu())
    return cpu::take_in_scores(scores, softmax.peaks, softmax.totals, softmax.sums);
  const DType dtype = scores.dtype();
  const Tensor factors = softmax.peaks.clone();
  apply(kMaximum, dtype, softmax.peaks, {softmax.peaks, row_totals(ReduceOp::kMax, scores)});
  exponentiate(factors, softmax.peaks);
  exponentiate(scores, softmax.peaks);
  apply(kMultiply, dtype, softmax.sums, {softmax.sums, factors});
  apply(kMultiply, dtype, softmax.totals, {softmax.totals, factors});
  apply(kAdd, dtype, softmax.totals, {softmax.totals, row_totals(ReduceOp::kSum, scores)});
}

}  // namespace

RunningSoftmax RunningSoftmax::into(const Tensor& sums) {
  const Shape shape = with_extent(sums.shape(), sums.ndim() - 1, 1);
  RunningSoftmax softmax = {Tensor::empty(shape, sums.dtype(), sums.device()),
                            Tensor::zeros(shape, sums.dtype(), sums.device()), sums};
  softmax.peaks.fill(sums.dtype() == DType::kFloat32 ? std::numeric_limits<float>::lowest()
                                                     : std::numeric_limits<double>::lowest());
  sums.fill(0);
  return softmax;
}

void RunningSoftmax::finish() const {
  const DType dtype = sums.dtype();
  apply(kWhere, dtype, totals,
        {applied(kEqual, dtype, {totals, 0}), 0, applied(kDivide, dtype, {1, totals})});
  apply(kMultiply, dtype, sums, {sums, totals});
}

void attend(const Encounter& encounter, const RunningSoftmax& softmax) {
  for_each_block(encounter, [&](const Block& block) {
    const Tensor scores = block.scores();
    const Tensor sums = block.by_query(softmax.sums);
    take_in(scores, {block.by_query(softmax.peaks), block.by_query(softmax.totals), sums});
    multiply_into(sums, scores, block.by_key(encounter.values), {.accumulates = true});
  });
}

// The weights are left without their totals, which go into the gradient instead: the logarithm of a
// total would be lost beside the peak of a row that is masked by a large number.
void attend_backward(const Encounter& encounter, const RunningSoftmax& softmax,
                     const Tensor& gradient, const EncounterGradients& into) {
  const DType dtype = gradient.dtype();
  const Tensor pulls = Tensor::empty(gradient.shape(), dtype, gradient.device());
  apply(kMultiply, dtype, pulls, {gradient, softmax.totals});
  const Tensor means =
      row_totals(ReduceOp::kSum, applied(kMultiply, dtype, {pulls, softmax.sums})).astype(dtype);
  const Scaling scaled = {.scale = encounter.scale, .accumulates = true};
  for_each_block(encounter, [&](const Block& block) {
    const Tensor weights = block.scores();
    const Tensor pull = block.by_query(pulls);
    exponentiate(weights, block.by_query(softmax.peaks));
    if (into.values.defined())
      multiply_into(block.by_key(into.values), turned(weights), pull, {.accumulates = true});
    const Tensor slopes = block.room();
    multiply_into(slopes, pull, turned(block.by_key(encounter.values)));
    apply(kSubtract, dtype, slopes, {slopes, block.by_query(means)});
    apply(kMultiply, dtype, slopes, {slopes, weights});
    if (into.queries.defined())
      multiply_into(block.by_query(into.queries), slopes, block.by_key(encounter.keys), scaled);
    if (into.keys.defined())
      multiply_into(block.by_key(into.keys), turned(slopes), block.by_query(encounter.queries),
                    scaled);
    if (into.mask.defined())
      reduce_into(ReduceOp::kSum, slice_broadcast(into.mask, block.box()), slopes);
  });
}

}  // namespace shardtensor::internal
