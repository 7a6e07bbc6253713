// A product of a matrix with a few vectors is bound by reading the matrix, so it widens the halves
// in registers. Any other goes to oneDNN, or is widened in panels for the float32 product.

#include "shardtensor/kernels/cpu/half_product.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cstring>

#include "shardtensor/base/memory/buffer.h"
#include "shardtensor/base/strided/half_math.h"
#include "shardtensor/base/strided/half_rows.h"
#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/cpu/threads.h"

#ifdef __x86_64__
#include <immintrin.h>
#endif

namespace shardtensor::internal::cpu {
namespace {

// With more vectors than this, the float32 product makes up for the cost of its panels.
constexpr int64_t kMostProductVectors = 16;
// A work item computes this many outputs for each vector.
constexpr int64_t kOutputsPerItem = 1024;
constexpr int64_t kLongestPanel = 1024;
constexpr int64_t kShortestPanel = 128;

// Describes either factor as `count` lines, each of which has the product's depth. One of the two
// steps is 1.
struct HalfFactor {
  template <typename T = uint16_t>
  const T* at(int64_t index, int64_t line, int64_t term) const {
    return reinterpret_cast<const T*>(data) + index * batch_step + line * line_step +
           term * term_step;
  }

  const std::byte* data;
  int64_t count;
  int64_t batch_step;
  int64_t line_step;
  int64_t term_step;
  // This is the distance between the results of adjacent lines.
  int64_t result_step;
};

// Holds a product, with the factor that has more lines as the large one.
struct HalfProduct {
  explicit HalfProduct(const Algebra::Product& p)
      : given(p),
        large(factor_of(p.a, p.m, /*has_dense_lines=*/p.a.is_transposed, 1)),
        small(factor_of(p.b, p.n, /*has_dense_lines=*/!p.b.is_transposed, p.c.column_step)),
        is_swapped(p.n > p.m) {
    if (is_swapped) std::swap(large, small);
  }

  static HalfFactor factor_of(const Algebra::Matrices& matrices, int count, bool has_dense_lines,
                              int result_step) {
    const int64_t step = matrices.column_step;
    return {matrices.data,
            count,
            matrices.batch_step,
            has_dense_lines ? step : 1,
            has_dense_lines ? 1 : step,
            result_step};
  }

  float* result(int64_t index, int64_t of_large, int64_t of_small) const {
    return reinterpret_cast<float*>(given.c.data) + index * given.c.batch_step +
           of_large * large.result_step + of_small * small.result_step;
  }

  const Algebra::Product& given;
  HalfFactor large;
  HalfFactor small;
  bool is_swapped;
};

// A reader widens a group of 16 halves into two vectors of floats, and `place` says where each
// lands. Vectors are passed by reference, since the way to pass them by value depends on the
// instruction set.
constexpr int64_t kHalfGroup = 16;
using EightFloats [[gnu::vector_size(32)]] = float;
using EightWords [[gnu::vector_size(32)]] = uint32_t;

struct FloatGroup {
  EightFloats low;
  EightFloats high;
};

struct BFloat16Reader {
  using Half = BFloat16;
  static_assert(std::endian::native == std::endian::little);

  // Taking even and odd elements apart needs no shuffle.
  static constexpr int64_t place(int64_t i) {
    return i / kHalfGroup * kHalfGroup + i % 2 * 8 + i % kHalfGroup / 2;
  }
  static SHARDTENSOR_INLINE void read(const Half* from, FloatGroup& group) {
    EightWords pairs;
    std::memcpy(&pairs, from, sizeof pairs);
    group.low = reinterpret_cast<EightFloats>(pairs << 16);
    group.high = reinterpret_cast<EightFloats>(pairs & 0xffff0000U);
  }
};

struct Float16Reader {
  using Half = Float16;

  static constexpr int64_t place(int64_t i) { return i; }
  static void read(const Half* from, FloatGroup& group) {
    std::array<float, kHalfGroup> values;
#pragma omp simd
    for (int64_t i = 0; i < kHalfGroup; ++i) values[i] = half_to_float(from[i]);
    std::memcpy(&group, values.data(), sizeof group);
  }
};

#ifdef __x86_64__
struct F16cReader : Float16Reader {
  SHARDTENSOR_HALF_VECTORS static void read(const Half* from, FloatGroup& group) {
    const auto* vectors = reinterpret_cast<const __m128i*>(from);
    group.low = _mm256_cvtph_ps(_mm_loadu_si128(vectors));
    group.high = _mm256_cvtph_ps(_mm_loadu_si128(vectors + 1));
  }
};
#endif

// This class multiplies some lines of the large factor by all of the small one's, which are called
// vectors. The order of each sum depends only on the depth and on which way the large factor lies.
template <typename Reader>
class VectorProducts {
 public:
  using Half = typename Reader::Half;

  explicit VectorProducts(const HalfProduct& product)
      : product_(product),
        depth_(product.given.k),
        groups_(ceil_div(depth_, kHalfGroup)),
        has_dense_lines_(product.large.term_step == 1),
        vectors_(product.small.count * groups_ * int64_t{sizeof(FloatGroup)}),
        totals_(product.small.count * kOutputsPerItem * int64_t{sizeof(float)}) {}

  SHARDTENSOR_INLINE void run(int64_t first_item, int64_t last_item) {
    const int64_t items = ceil_div(product_.large.count, kOutputsPerItem);
    for (int64_t item = first_item; item < last_item; ++item) {
      index_ = item / items;
      const int64_t begin = item % items * kOutputsPerItem;
      const int64_t end = std::min(begin + kOutputsPerItem, product_.large.count);
      if (item == first_item || begin == 0) widen_vectors();
      has_dense_lines_ ? take_dot_products(begin, end) : add_multiples(begin, end);
    }
  }

 private:
  static constexpr int kLines = 4;
  static constexpr int kTerms = 4;

  float* vector_at(int64_t vector) const {
    return reinterpret_cast<float*>(vectors_.data()) + vector * groups_ * kHalfGroup;
  }

  void widen_vectors() const {
    const HalfFactor& small = product_.small;
    for (int64_t vector = 0; vector < small.count; ++vector) {
      float* to = vector_at(vector);
      const Half* from = small.at<Half>(index_, vector, 0);
      std::fill_n(to + (groups_ - 1) * kHalfGroup, kHalfGroup, 0.0F);
      for (int64_t term = 0; term < depth_; ++term)
        to[has_dense_lines_ ? Reader::place(term) : term] =
            half_to_float(from[term * small.term_step]);
    }
  }

  // Reads fewer halves than a group has, followed by zeros.
  static SHARDTENSOR_INLINE void read_rest(const Half* from, int64_t count, FloatGroup& group) {
    std::array<Half, kHalfGroup> padded = {};
    std::copy_n(from, count, padded.begin());
    Reader::read(padded.data(), group);
  }

  SHARDTENSOR_INLINE void take_dot_products(int64_t begin, int64_t end) const {
    for (int64_t line = begin; line < end; line += kLines) {
      int64_t vector = 0;
      for (; vector + 2 <= product_.small.count; vector += 2) dot_block<2>(line, end, vector);
      if (vector < product_.small.count) dot_block<1>(line, end, vector);
    }
  }

  template <int kVectors>
  SHARDTENSOR_INLINE void dot_block(int64_t first, int64_t end, int64_t first_vector) const {
    // A block that passes the end takes the last line several times.
    std::array<const Half*, kLines> lines;
    for (int line = 0; line < kLines; ++line)
      lines[line] = product_.large.at<Half>(index_, std::min(first + line, end - 1), 0);
    const auto* vectors = reinterpret_cast<const FloatGroup*>(vector_at(first_vector));
    const int64_t to_next_block = kLines * product_.large.line_step * int64_t{sizeof(Half)};
    const int64_t whole_groups = depth_ / kHalfGroup;
    EightFloats sums[kLines][kVectors] = {};
    FloatGroup weights;
    for (int64_t group = 0; group < whole_groups; ++group) {
#pragma GCC unroll 4
      for (int line = 0; line < kLines; ++line) {
        if (line % 2 == 0)
          prefetch_beyond(lines[line + group % 2] + group * kHalfGroup, to_next_block);
        Reader::read(lines[line] + group * kHalfGroup, weights);
        for (int vector = 0; vector < kVectors; ++vector) {
          const FloatGroup& x = vectors[vector * groups_ + group];
          sums[line][vector] += weights.low * x.low + weights.high * x.high;
        }
      }
    }
#pragma GCC unroll 4
    for (int line = 0; line < kLines; ++line) {
      if (whole_groups < groups_)
        read_rest(lines[line] + whole_groups * kHalfGroup, depth_ % kHalfGroup, weights);
      for (int vector = 0; vector < kVectors; ++vector) {
        EightFloats sum = sums[line][vector];
        if (whole_groups < groups_) {
          const FloatGroup& x = vectors[vector * groups_ + whole_groups];
          sum += weights.low * x.low + weights.high * x.high;
        }
        *product_.result(index_, std::min(first + line, end - 1), first_vector + vector) =
            ((sum[0] + sum[4]) + (sum[1] + sum[5])) + ((sum[2] + sum[6]) + (sum[3] + sum[7]));
      }
    }
  }

  SHARDTENSOR_INLINE void add_multiples(int64_t begin, int64_t end) const {
    const int64_t padded = round_up(end - begin, kHalfGroup);
    const int64_t vectors = product_.small.count;
    auto* totals = reinterpret_cast<float*>(totals_.data());
    std::fill_n(totals, vectors * padded, 0.0F);
    for (int64_t term = 0; term < depth_;) {
      const bool is_whole = term + kTerms <= depth_;
      const Half* from = product_.large.at<Half>(index_, begin, term);
      for (int64_t vector = 0; vector < vectors; ++vector) {
        auto* to = reinterpret_cast<FloatGroup*>(totals + vector * padded);
        is_whole ? add_terms<kTerms>(to, from, end - begin, vector_at(vector) + term)
                 : add_terms<1>(to, from, end - begin, vector_at(vector) + term);
      }
      term += is_whole ? kTerms : 1;
    }
    for (int64_t vector = 0; vector < vectors; ++vector) {
      for (int64_t line = begin; line < end; ++line)
        *product_.result(index_, line, vector) =
            totals[vector * padded + Reader::place(line - begin)];
    }
  }

  template <int kCount>
  SHARDTENSOR_INLINE void add_terms(FloatGroup* __restrict to, const Half* from, int64_t length,
                                    const float* __restrict factors) const {
    const int64_t step = product_.large.term_step;
    const int64_t to_later_terms = 2 * kTerms * step * int64_t{sizeof(Half)};
    FloatGroup weights;
    for (; length >= kHalfGroup; length -= kHalfGroup, from += kHalfGroup, ++to) {
      FloatGroup sum = {to->low, to->high};
#pragma GCC unroll 4
      for (int term = 0; term < kCount; ++term) {
        prefetch_beyond(from + term * step, to_later_terms);
        Reader::read(from + term * step, weights);
        sum.low += weights.low * factors[term];
        sum.high += weights.high * factors[term];
      }
      to->low = sum.low;
      to->high = sum.high;
    }
    for (int term = 0; term < kCount && length > 0; ++term) {
      read_rest(from + term * step, length, weights);
      to->low += weights.low * factors[term];
      to->high += weights.high * factors[term];
    }
  }

  const HalfProduct& product_;
  int64_t depth_;
  int64_t groups_;
  bool has_dense_lines_;
  int64_t index_ = 0;
  Buffer vectors_;
  Buffer totals_;
};

template <typename Reader>
void run_vector_products(const HalfProduct& product, int64_t begin, int64_t end) {
  VectorProducts<Reader>(product).run(begin, end);
}

#ifdef __x86_64__
template <typename Reader>
[[gnu::flatten]] SHARDTENSOR_HALF_VECTORS void run_vector_products_in_avx2(
    const HalfProduct& product, int64_t begin, int64_t end) {
  VectorProducts<Reader>(product).run(begin, end);
}
#endif

void multiply_by_few_vectors(const HalfProduct& product) {
  const Algebra::Product& p = product.given;
  const bool is_float16 = p.dtype == DType::kFloat16;
  auto* run = is_float16 ? run_vector_products<Float16Reader> : run_vector_products<BFloat16Reader>;
#ifdef __x86_64__
  if (has_half_vectors()) {
    run = is_float16 ? run_vector_products_in_avx2<F16cReader>
                     : run_vector_products_in_avx2<BFloat16Reader>;
  }
#endif
  parallel_for(p.batch * ceil_div(product.large.count, kOutputsPerItem),
               p.batch * product.large.count * p.k,
               [&](int64_t begin, int64_t end) { run(product, begin, end); });
}

// This class holds a block of a factor in float32, which lies the same way as the factor does.
class WidenedPanel {
 public:
  WidenedPanel(const HalfFactor& factor, DType dtype, int64_t most_lines, int64_t most_terms)
      : factor_(factor),
        dtype_(dtype),
        floats_(std::min(most_lines, factor.count) * most_terms * int64_t{sizeof(float)}) {}

  void fill(int64_t index, int64_t line, int64_t lines, int64_t term, int64_t terms) {
    const uint16_t* from = factor_.at(index, line, term);
    const int64_t rows = has_dense_lines() ? lines : terms;
    const int64_t step = has_dense_lines() ? factor_.line_step : factor_.term_step;
    row_length_ = has_dense_lines() ? terms : lines;
    auto* to = reinterpret_cast<float*>(floats_.data());
    parallel_for(rows, lines * terms, [&](int64_t begin, int64_t end) {
      for (int64_t row = begin; row < end; ++row)
        widen_row(dtype_, to + row * row_length_, from + row * step, row_length_);
    });
  }

  Algebra::Matrices as_factor(bool is_left) const {
    return {floats_.data(), static_cast<int>(row_length_), 0, has_dense_lines() == is_left};
  }

 private:
  bool has_dense_lines() const { return factor_.term_step == 1; }

  const HalfFactor& factor_;
  DType dtype_;
  Buffer floats_;
  int64_t row_length_ = 0;
};

void multiply_in_panels(const HalfProduct& product) {
  const Algebra::Product& p = product.given;
  // The float32 product packs the small panel at each call, which a longer large panel makes up
  // for. A shorter one stays in a nearer cache.
  const int64_t most_large = std::clamp(4 * product.small.count, kShortestPanel, kLongestPanel);
  const int64_t most_terms = std::min<int64_t>(p.k, kLongestPanel);
  WidenedPanel large(product.large, p.dtype, most_large, most_terms);
  WidenedPanel small(product.small, p.dtype, kLongestPanel, most_terms);
  const auto multiply_block = [&](int64_t index, int64_t term, int64_t first_small) {
    const int64_t terms = std::min(most_terms, p.k - term);
    const int64_t small_lines = std::min(kLongestPanel, product.small.count - first_small);
    small.fill(index, first_small, small_lines, term, terms);
    for (int64_t first = 0; first < product.large.count; first += most_large) {
      const int64_t large_lines = std::min(most_large, product.large.count - first);
      large.fill(index, first, large_lines, term, terms);
      auto* result = reinterpret_cast<std::byte*>(product.result(index, first, first_small));
      algebra().multiply({.stream = p.stream,
                          .dtype = DType::kFloat32,
                          .batch = 1,
                          .m = static_cast<int>(product.is_swapped ? small_lines : large_lines),
                          .n = static_cast<int>(product.is_swapped ? large_lines : small_lines),
                          .k = static_cast<int>(terms),
                          .a = (product.is_swapped ? small : large).as_factor(/*is_left=*/true),
                          .b = (product.is_swapped ? large : small).as_factor(/*is_left=*/false),
                          .c = {result, p.c.column_step, 0},
                          .scaling = {.accumulates = term > 0}});
    }
  };
  for (int64_t index = 0; index < p.batch; ++index) {
    for (int64_t first = 0; first < product.small.count; first += kLongestPanel) {
      for (int64_t term = 0; term < p.k; term += most_terms) multiply_block(index, term, first);
    }
  }
}

}  // namespace

void multiply_halves(const Algebra::Product& product) {
  const HalfProduct halves(product);
  if (halves.small.count <= kMostProductVectors) return multiply_by_few_vectors(halves);
  if (!multiply_halves_by_onednn(product)) multiply_in_panels(halves);
}

}  // namespace shardtensor::internal::cpu
