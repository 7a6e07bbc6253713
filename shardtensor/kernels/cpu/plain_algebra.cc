#include "shardtensor/kernels/cpu/plain_algebra.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <complex>

#include "shardtensor/base/memory/buffer.h"
#include "shardtensor/kernels/cpu/threads.h"

namespace shardtensor::internal::cpu {
namespace {

// A product takes its left factor in blocks of this size, which stay in cache. Summing each block
// by itself also keeps the rounding of long sums small.
constexpr int64_t kBlockRows = 64;
constexpr int64_t kBlockDepth = 128;

template <typename T>
using RealOf = decltype(std::real(T()));

// The standard complex product checks each result for NaN, which keeps a loop scalar.
template <typename T>
T plain_product(T a, T b) {
  if constexpr (std::is_floating_point_v<T>) {
    return a * b;
  } else {
    return {a.real() * b.real() - a.imag() * b.imag(), a.real() * b.imag() + a.imag() * b.real()};
  }
}

template <typename T>
void add_multiple(T* __restrict to, const T* __restrict from, T factor, int64_t count) {
  for (int64_t i = 0; i < count; ++i) to[i] += plain_product(from[i], factor);
}

template <typename T>
T* element_of(const Algebra::Matrices& matrices, int64_t index, int64_t row, int64_t column) {
  if (matrices.is_transposed) std::swap(row, column);
  return reinterpret_cast<T*>(matrices.data) + index * matrices.batch_step + row +
         column * matrices.column_step;
}

template <typename T>
void multiply_columns(const Algebra::Product& p, int64_t index, int64_t begin, int64_t end,
                      T* block) {
  const auto scale = static_cast<RealOf<T>>(p.scaling.scale);
  std::array<T, kBlockRows> sums;
  for (int64_t top = 0; top < p.m; top += kBlockRows) {
    const int64_t rows = std::min(kBlockRows, p.m - top);
    for (int64_t first = 0; first < p.k; first += kBlockDepth) {
      const int64_t depth = std::min(kBlockDepth, p.k - first);
      for (int64_t term = 0; term < depth; ++term) {
        for (int64_t i = 0; i < rows; ++i)
          block[term * rows + i] = *element_of<T>(p.a, index, top + i, first + term);
      }
      const bool adds = first > 0 || p.scaling.accumulates;
      for (int64_t column = begin; column < end; ++column) {
        std::fill_n(sums.begin(), rows, T());
        for (int64_t term = 0; term < depth; ++term) {
          add_multiple(sums.data(), block + term * rows,
                       *element_of<T>(p.b, index, first + term, column), rows);
        }
        T* out = element_of<T>(p.c, index, top, column);
        for (int64_t i = 0; i < rows; ++i) out[i] = (adds ? out[i] : T()) + sums[i] * scale;
      }
    }
  }
}

// The functions below work on one compact, column-major matrix `a` of the size `n`.

template <typename T>
bool factorize_by_cholesky(T* a, int64_t n) {
  for (int64_t j = 0; j < n; ++j) {
    T* column = a + j * n;
    for (const T* earlier = a; earlier != column; earlier += n) {
      T factor = -earlier[j];
      if constexpr (!std::is_floating_point_v<T>) factor = std::conj(factor);
      add_multiple(column + j, earlier + j, factor, n - j);
    }
    if (!(std::real(column[j]) > 0)) return false;
    const RealOf<T> root = std::sqrt(std::real(column[j]));
    column[j] = root;
    for (int64_t i = j + 1; i < n; ++i) column[i] /= root;
  }
  return true;
}

// Leaves the factors L and U of Gaussian elimination in `a`, and swaps the rows of `b` as it does
// those of `a`.
template <typename T>
bool factorize_with_pivots(T* a, int64_t n, T* b, int64_t columns) {
  const auto size_of = [](T x) { return std::abs(std::real(x)) + std::abs(std::imag(x)); };
  for (int64_t j = 0; j < n; ++j) {
    T* column = a + j * n;
    const int64_t pivot = std::ranges::max_element(column + j, column + n, {}, size_of) - column;
    if (column[pivot] == T()) return false;
    for (int64_t k = 0; k < n; ++k) std::swap(a[k * n + j], a[k * n + pivot]);
    for (int64_t k = 0; k < columns; ++k) std::swap(b[k * n + j], b[k * n + pivot]);
    for (int64_t i = j + 1; i < n; ++i) column[i] /= column[j];
    for (T* later = column + n; later != a + n * n; later += n)
      add_multiple(later + j + 1, column + j + 1, -later[j], n - j - 1);
  }
  return true;
}

template <typename T>
void substitute(const T* a, int64_t n, T* b, int64_t columns, bool is_upper,
                bool has_unit_diagonal) {
  parallel_for(columns, columns * n * n, [&](int64_t begin, int64_t end) {
    for (T* x = b + begin * n; x != b + end * n; x += n) {
      for (int64_t step = 0; step < n; ++step) {
        const int64_t j = is_upper ? n - 1 - step : step;
        if (!has_unit_diagonal) x[j] /= a[j * n + j];
        const int64_t first = is_upper ? 0 : j + 1;
        add_multiple(x + first, a + j * n + first, -x[j], n - 1 - step);
      }
    }
  });
}

// Calls `fn(one)`, where `one` has the element type of `dtype`.
template <typename Fn>
void with_element_type(DType dtype, Fn fn) {
  with_routine<std::complex>(dtype, 0, 0, 0, 0, [&](auto one, int /*routine*/) { fn(one); });
}

// Calls `fn(index, a, b)` with the matrices of each system.
template <typename Fn>
void for_each_system(const Algebra::Systems& s, Fn fn) {
  with_element_type(s.dtype, [&]<typename T>(T) {
    for (int64_t index = 0; index < s.batch; ++index) {
      fn(index, reinterpret_cast<T*>(s.a) + index * s.n * s.n,
         reinterpret_cast<T*>(s.b) + index * s.n * s.columns);
    }
  });
}

class PlainAlgebra final : public Algebra {
 public:
  void multiply(const Product& p) override {
    with_element_type(p.dtype, [&]<typename T>(T) {
      const int64_t columns = p.batch * p.n;
      const int64_t depth = std::min<int64_t>(p.k, kBlockDepth);
      parallel_for(columns, columns * p.m * depth, [&](int64_t begin, int64_t end) {
        const Buffer block(std::min<int64_t>(p.m, kBlockRows) * depth * int64_t{sizeof(T)});
        for (int64_t index = begin / p.n; index * p.n < end; ++index) {
          multiply_columns(p, index, std::max<int64_t>(begin - index * p.n, 0),
                           std::min<int64_t>(end - index * p.n, p.n),
                           reinterpret_cast<T*>(block.data()));
        }
      });
    });
  }

  void cholesky(const Systems& s) override {
    for_each_system(s, [&](int64_t index, auto* a, auto* /*b*/) {
      s.failures[index] = factorize_by_cholesky(a, s.n) ? 0 : 1;
    });
  }

  void solve(const Systems& s) override {
    for_each_system(s, [&](int64_t index, auto* a, auto* b) {
      s.failures[index] = factorize_with_pivots(a, s.n, b, s.columns) ? 0 : 1;
      if (s.failures[index] != 0) return;
      substitute(a, s.n, b, s.columns, /*is_upper=*/false, /*has_unit_diagonal=*/true);
      substitute(a, s.n, b, s.columns, /*is_upper=*/true, /*has_unit_diagonal=*/false);
    });
  }

  void solve_triangular(const Systems& s, bool is_upper, bool has_unit_diagonal) override {
    for_each_system(s, [&](int64_t /*index*/, auto* a, auto* b) {
      substitute(a, s.n, b, s.columns, is_upper, has_unit_diagonal);
    });
  }
};

}  // namespace

Algebra& plain_algebra() {
  static PlainAlgebra instance;
  return instance;
}

}  // namespace shardtensor::internal::cpu
