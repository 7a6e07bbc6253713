// On the CPU, all steps run on one block before the next, so each vector comes from memory once. On
// a GPU, each step is composed of the ordinary kernels.

#include "shardtensor/solvers/vector_steps.h"

#include <algorithm>
#include <cstring>
#include <vector>

#include "shardtensor/base/memory/storage.h"
#include "shardtensor/base/util/avx2.h"
#include "shardtensor/kernels/cpu/threads.h"
#include "shardtensor/kernels/elementwise.h"
#include "shardtensor/kernels/reduce.h"

namespace shardtensor::internal {
namespace {

constexpr int64_t kBlockElements = 2048;
// The loops take this many real numbers at a time.
constexpr int64_t kChunk = 16;

// The steps read their vectors in turn, so the processor's own prefetching does not reach the next
// block.
template <typename T>
void prefetch_next_block(const T* chunk) {
  for (size_t line = 0; line < kChunk * sizeof(T); line += 64)
    __builtin_prefetch(reinterpret_cast<const char*>(chunk + kBlockElements) + line);
}

// A block is some rows of consecutive elements. It counts a complex number as two real ones.
struct VectorBlock {
  template <typename T>
  struct Operand {
    T* first;
    int64_t row_step;
  };

  template <typename T>
  Operand<T> in(const Tensor& tensor) const {
    const int64_t offset = tensor.storage_offset() + dot(index, tensor.strides());
    return {reinterpret_cast<T*>(tensor.storage().data()) + offset * parts + first_column,
            row_dim >= 0 ? tensor.strides()[row_dim] * parts : 0};
  }

  Shape index;
  int row_dim;
  int64_t parts;
  int64_t first_column;
  int64_t rows;
  int64_t columns;
};

// This class cuts the shard into blocks. Their rows are as long as all the strides allow.
class VectorBlocks {
 public:
  explicit VectorBlocks(std::span<const VectorStep> steps)
      : shape_(steps[0].x->shape()),
        parts_(is_complex(steps[0].x->dtype()) ? 2 : 1),
        row_dim_(shape_.size() - 1) {
    const auto continues_row = [&](const Tensor* tensor) {
      return tensor == nullptr || shape_[row_dim_] == 1 || tensor->strides()[row_dim_] == columns_;
    };
    const auto does_for_step = [&](const VectorStep& step) {
      return continues_row(step.out) && continues_row(step.x) && continues_row(step.y);
    };
    while (row_dim_ >= 0 && std::ranges::all_of(steps, does_for_step))
      columns_ *= shape_[row_dim_--];
    rows_ = row_dim_ >= 0 ? shape_[row_dim_] : 1;
    rows_per_block_ = std::max<int64_t>(kBlockElements / columns_, 1);
    blocks_per_row_ = ceil_div(columns_, kBlockElements);
    row_groups_ = ceil_div(rows_, rows_per_block_);
  }

  int64_t count() const {
    return shape_.numel() / (rows_ * columns_) * row_groups_ * blocks_per_row_;
  }

  VectorBlock at(int64_t position) const {
    const int64_t column = position % blocks_per_row_ * kBlockElements;
    position /= blocks_per_row_;
    const int64_t row = position % row_groups_ * rows_per_block_;
    position /= row_groups_;
    Shape index = Shape::filled(shape_.size(), 0);
    if (row_dim_ >= 0) index[row_dim_] = row;
    for (int dim = row_dim_ - 1; dim >= 0; position /= shape_[dim--])
      index[dim] = position % shape_[dim];
    return {.index = index,
            .row_dim = row_dim_,
            .parts = parts_,
            .first_column = column * parts_,
            .rows = std::min(rows_per_block_, rows_ - row),
            .columns = std::min(kBlockElements, columns_ - column) * parts_};
  }

 private:
  Shape shape_;
  int64_t parts_;
  // This is the last dimension that is not part of a row, or -1.
  int row_dim_;
  int64_t columns_ = 1;
  int64_t rows_;
  int64_t rows_per_block_;
  int64_t blocks_per_row_;
  int64_t row_groups_;
};

template <typename T, bool kAdds>
void update_block(const VectorStep& step, const VectorBlock& block) {
  auto [out, out_step] = block.in<T>(*step.out);
  auto [x, x_step] = block.in<T>(*step.x);
  auto [y, y_step] = block.in<T>(*step.y);
  const auto real = static_cast<T>(step.factor.real());
  const auto imaginary = static_cast<T>(step.factor.imag());
  const int64_t columns = block.columns;
  for (int64_t row = 0; row < block.rows; ++row) {
    T* to = out + row * out_step;
    const T* term = x + row * x_step;
    const T* scaled = y + row * y_step;
    if (block.parts == 1 || imaginary == 0) {
      const auto update = [&](int64_t first, int64_t count) {
#pragma omp simd
        for (int64_t i = 0; i < count; ++i)
          to[first + i] =
              kAdds ? term[first + i] + real * scaled[first + i] : real * scaled[first + i];
      };
      int64_t done = 0;
      for (; done + kChunk <= columns; done += kChunk) {
        prefetch_next_block(term + done);
        prefetch_next_block(scaled + done);
        update(done, kChunk);
      }
      update(done, columns - done);
      continue;
    }
#pragma omp simd
    for (int64_t i = 0; i < columns; i += 2) {
      const T first = real * scaled[i] - imaginary * scaled[i + 1];
      const T second = real * scaled[i + 1] + imaginary * scaled[i];
      to[i] = kAdds ? term[i] + first : first;
      to[i + 1] = kAdds ? term[i + 1] + second : second;
    }
  }
}

// Returns the real part of the block's sum of `conj(x) * y`, or its imaginary part.
template <typename T, bool kIsImaginary>
double dot_of_block(const VectorStep& step, const VectorBlock& block) {
  using Lanes [[gnu::vector_size(4 * sizeof(double))]] = double;
  const auto add_four = [](Lanes& sums, const T* a, const T* b) {
    const Lanes left = {a[0], a[1], a[2], a[3]};
    sums += left * (kIsImaginary ? Lanes{b[1], -b[0], b[3], -b[2]} : Lanes{b[0], b[1], b[2], b[3]});
  };
  const auto [x, x_step] = block.in<T>(*step.x);
  const auto [y, y_step] = block.in<T>(*step.y);
  Lanes sums[4] = {};  // NOLINT(modernize-avoid-c-arrays): a template would drop the attribute.
  double rest = 0;
  for (int64_t row = 0; row < block.rows; ++row) {
    const T* a = x + row * x_step;
    const T* b = y + row * y_step;
    int64_t i = 0;
    for (; i + kChunk <= block.columns; i += kChunk) {
      prefetch_next_block(a + i);
      prefetch_next_block(b + i);
      for (int part = 0; part < 4; ++part) add_four(sums[part], a + i + 4 * part, b + i + 4 * part);
    }
    for (; i + 4 <= block.columns; i += 4) add_four(sums[0], a + i, b + i);
    for (; i < block.columns; ++i)
      rest += double{a[i]} * (!kIsImaginary ? b[i] : i % 2 == 0 ? b[i + 1] : -b[i - 1]);
  }
  const Lanes all = (sums[0] + sums[1]) + (sums[2] + sums[3]);
  return (all[0] + all[1]) + (all[2] + all[3]) + rest;
}

template <typename T>
void run_block_as(std::span<const VectorStep> steps, const VectorBlock& block, double* sums) {
  using enum VectorStep::Kind;
  for (const VectorStep& step : steps) {
    if (step.kind == kScale) update_block<T, false>(step, block);
    if (step.kind == kAdd) update_block<T, true>(step, block);
    if (step.out != nullptr) continue;
    sums[0] = dot_of_block<T, false>(step, block);
    if (step.kind == kDot && block.parts == 2) sums[1] = dot_of_block<T, true>(step, block);
    sums += block.parts;
  }
}

SHARDTENSOR_ALSO_IN_AVX2 void run_block(std::span<const VectorStep> steps, const VectorBlock& block,
                                        double* sums) {
  real_dtype(steps[0].x->dtype()) == DType::kFloat32 ? run_block_as<float>(steps, block, sums)
                                                     : run_block_as<double>(steps, block, sums);
}

void run_steps_in_blocks(std::span<const VectorStep> steps, const Tensor& totals) {
  const VectorBlocks blocks(steps);
  const int64_t width = totals.numel() * (is_complex(totals.dtype()) ? 2 : 1);
  std::vector<double> sums(blocks.count() * width);
  parallel_for(blocks.count(), steps[0].x->numel(), [&](int64_t begin, int64_t end) {
    for (; begin < end; ++begin) run_block(steps, blocks.at(begin), sums.data() + begin * width);
  });
  auto* total = static_cast<double*>(address_of(totals));
  for (int64_t first = 0; first < std::ssize(sums); first += width) {
    for (int64_t part = 0; part < width; ++part) total[part] += sums[first + part];
  }
}

void run_steps_in_turn(std::span<const VectorStep> steps, const Tensor& totals) {
  using enum Function;
  const DType dtype = steps[0].x->dtype();
  int64_t product = 0;
  for (const VectorStep& step : steps) {
    const Tensor& x = *step.x;
    const Tensor& y = *step.y;
    const Scalar factor = is_complex(dtype) ? Scalar(step.factor) : Scalar(step.factor.real());
    if (step.kind == VectorStep::Kind::kScale) {
      apply(kMultiply, dtype, *step.out, {factor, y});
    } else if (step.kind == VectorStep::Kind::kAdd) {
      apply(kAdd, dtype, *step.out, {x, applied(kMultiply, dtype, {factor, y})});
    } else {
      const Tensor left = is_complex(dtype) ? applied(kConj, dtype, {x}) : x;
      reduce_into(ReduceOp::kSum, reshaped(totals.select(0, product++), Shape::filled(x.ndim(), 1)),
                  applied(kMultiply, totals.dtype(), {left, y}));
    }
  }
}

}  // namespace

void run_vector_steps(std::span<const VectorStep> steps, const Tensor& totals) {
  const Tensor& any = *steps[0].x;
  if (any.numel() == 0) return;
  any.device().is_cpu() ? run_steps_in_blocks(steps, totals) : run_steps_in_turn(steps, totals);
}

}  // namespace shardtensor::internal
