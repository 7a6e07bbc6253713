#include <cmath>
#include <complex>
#include <string>
#include <vector>

#include "shardtensor/kernels/cpu/half_product.h"
#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/cpu/openblas.h"
#include "shardtensor/kernels/cpu/plain_algebra.h"

namespace shardtensor::internal::cpu {
namespace {

// These types are LAPACK's Fortran interface, which passes the length of a string last.
using Potrf = void(const char* triangle, const int* n, void* a, const int* a_step, int* failure,
                   size_t triangle_length);
using Gesv = void(const int* n, const int* columns, void* a, const int* a_step, int* pivots,
                  void* b, const int* b_step, int* failure);

// These are the standard values and types of CBLAS. A machine's cblas.h may be that of another
// BLAS, with 64-bit integers.
constexpr int kColumnMajor = 102;
constexpr int kNotTransposed = 111;
constexpr int kTransposed = 112;
constexpr int kUpperTriangle = 121;
constexpr int kLowerTriangle = 122;
constexpr int kStoredDiagonal = 131;
constexpr int kUnitDiagonal = 132;
constexpr int kLeftSide = 141;
template <typename Factor>
using Gemm = void(int order, int a_form, int b_form, int m, int n, int k, Factor scale,
                  const void* a, int a_step, const void* b, int b_step, Factor kept, void* c,
                  int c_step);
template <typename Factor>
using Trsm = void(int order, int side, int triangle, int form, int diagonal, int m, int n,
                  Factor scale, const void* a, int a_step, void* b, int b_step);

// This class holds one routine for each of float32, float64, complex64 and complex128.
template <typename S, typename D = S, typename C = S>
class Routines {
 public:
  // The letter for the dtype goes between the two parts of the name.
  Routines(const std::string& prefix, const char* suffix)
      : s_(openblas_function<S>((prefix + 's' + suffix).c_str())),
        d_(openblas_function<D>((prefix + 'd' + suffix).c_str())),
        c_(openblas_function<C>((prefix + 'c' + suffix).c_str())),
        z_(openblas_function<C>((prefix + 'z' + suffix).c_str())) {}

  // Calls `fn(one, routine)` with the routine for `dtype`.
  template <typename Fn>
  void with(DType dtype, Fn fn) const {
    const BlasCall call;
    with_routine<std::complex>(dtype, s_, d_, c_, z_, fn);
  }

 private:
  S* s_;
  D* d_;
  C* c_;
  C* z_;
};

// CBLAS takes complex factors by address.
template <typename T>
auto factor(const T& value) {
  if constexpr (std::is_floating_point_v<T>) {
    return value;
  } else {
    return &value;
  }
}

template <typename T>
T* matrix_at(std::byte* data, int64_t index, int64_t step) {
  return reinterpret_cast<T*>(data) + index * step;
}

// OpenBLAS is looked for only once a call needs it, since oneDNN may take all of the products.
class OpenBlas final : public Algebra {
 public:
  void multiply(const Product& p) override {
    if (multiply_by_onednn(p)) return;
    if (!can_use_openblas()) return plain_algebra().multiply(p);
    const auto form = [](const Matrices& matrices) {
      return matrices.is_transposed ? kTransposed : kNotTransposed;
    };
    static const Routines<Gemm<float>, Gemm<double>, Gemm<const void*>> kGemm("cblas_", "gemm");
    kGemm.with(p.dtype, [&]<typename T>(T one, auto gemm) {
      const T scale = one * static_cast<decltype(std::real(one))>(p.scaling.scale);
      const T kept = p.scaling.accumulates ? one : T();
      for (int64_t index = 0; index < p.batch; ++index) {
        const auto at = [&](const Matrices& matrices) {
          return matrix_at<T>(matrices.data, index, matrices.batch_step);
        };
        gemm(kColumnMajor, form(p.a), form(p.b), p.m, p.n, p.k, factor(scale), at(p.a),
             p.a.column_step, at(p.b), p.b.column_step, factor(kept), at(p.c), p.c.column_step);
      }
    });
  }

  bool multiply_halves(const Product& p) override {
    cpu::multiply_halves(p);
    return true;
  }

  void cholesky(const Systems& s) override {
    if (!can_use_openblas()) return plain_algebra().cholesky(s);
    static const Routines<Potrf> kPotrf("", "potrf_");
    kPotrf.with(s.dtype, [&]<typename T>(T, Potrf* potrf) {
      for (int64_t index = 0; index < s.batch; ++index) {
        T* factor = matrix_at<T>(s.a, index * s.n, s.n);
        potrf("L", &s.n, factor, &s.n, &s.failures[index], 1);
        // LAPACK fails on a NaN, but OpenBLAS passes it on to the diagonal.
        for (int64_t row = 0; row < s.n; ++row) {
          if (std::isnan(std::real(factor[row * s.n + row]))) s.failures[index] = s.n;
        }
      }
    });
  }

  void solve(const Systems& s) override {
    if (!can_use_openblas()) return plain_algebra().solve(s);
    static const Routines<Gesv> kGesv("", "gesv_");
    std::vector<int> pivots(s.n);
    kGesv.with(s.dtype, [&]<typename T>(T, Gesv* gesv) {
      for (int64_t index = 0; index < s.batch; ++index) {
        gesv(&s.n, &s.columns, matrix_at<T>(s.a, index * s.n, s.n), &s.n, pivots.data(),
             matrix_at<T>(s.b, index * s.n, s.columns), &s.n, &s.failures[index]);
      }
    });
  }

  void solve_triangular(const Systems& s, bool is_upper, bool has_unit_diagonal) override {
    if (!can_use_openblas())
      return plain_algebra().solve_triangular(s, is_upper, has_unit_diagonal);
    static const Routines<Trsm<float>, Trsm<double>, Trsm<const void*>> kTrsm("cblas_", "trsm");
    kTrsm.with(s.dtype, [&]<typename T>(T one, auto trsm) {
      for (int64_t index = 0; index < s.batch; ++index) {
        trsm(kColumnMajor, kLeftSide, is_upper ? kUpperTriangle : kLowerTriangle, kNotTransposed,
             has_unit_diagonal ? kUnitDiagonal : kStoredDiagonal, s.n, s.columns, factor(one),
             matrix_at<T>(s.a, index * s.n, s.n), s.n, matrix_at<T>(s.b, index * s.n, s.columns),
             s.n);
      }
    });
  }
};

}  // namespace

Algebra& algebra() {
  static OpenBlas instance;
  return instance;
}

}  // namespace shardtensor::internal::cpu
