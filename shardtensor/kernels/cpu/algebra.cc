#include <cblas.h>

#include <complex>
#include <mutex>
#include <vector>

// NOLINTBEGIN(readability-identifier-naming): LAPACKE's names.
#define lapack_complex_float std::complex<float>
#define lapack_complex_double std::complex<double>
// NOLINTEND(readability-identifier-naming)
#include <lapacke.h>

#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/cpu/threads.h"

namespace shardtensor::internal::cpu {
namespace {

// OpenBLAS has one thread count for the process. It is ours while any of our calls is running, and
// then the host's again.
class BlasThreads {
 public:
  BlasThreads() {
    const std::lock_guard lock(mutex);
    if (users++ > 0) return;
    hosts_count = openblas_get_num_threads();
    if (hosts_count != kernel_threads()) openblas_set_num_threads(kernel_threads());
  }
  BlasThreads(const BlasThreads&) = delete;
  BlasThreads& operator=(const BlasThreads&) = delete;
  ~BlasThreads() {
    const std::lock_guard lock(mutex);
    if (--users == 0 && hosts_count != openblas_get_num_threads())
      openblas_set_num_threads(hosts_count);
  }

 private:
  static inline std::mutex mutex;
  static inline int users = 0;
  static inline int hosts_count = 0;
};

// Calls `fn(one, routine)` with the one of the four routines that is for `dtype`.
template <typename Fn>
void with_routine(DType dtype, auto s, auto d, auto c, auto z, Fn fn) {
  const BlasThreads threads;
  if (dtype == DType::kFloat32) fn(1.0F, s);
  if (dtype == DType::kFloat64) fn(1.0, d);
  if (dtype == DType::kComplex64) fn(std::complex(1.0F), c);
  if (dtype == DType::kComplex128) fn(std::complex(1.0), z);
}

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

class OpenBlas final : public Algebra {
 public:
  void multiply(const Product& p) override {
    if (multiply_by_onednn(p)) return;
    const auto form = [](const Matrices& side) {
      return side.is_transposed ? CblasTrans : CblasNoTrans;
    };
    with_routine(p.dtype, cblas_sgemm, cblas_dgemm, cblas_cgemm, cblas_zgemm,
                 [&]<typename T>(T one, auto gemm) {
                   const T scale = one * static_cast<decltype(std::real(one))>(p.scaling.scale);
                   const T kept = p.scaling.accumulates ? one : T();
                   for (int64_t index = 0; index < p.batch; ++index) {
                     const auto at = [&](const Matrices& side) {
                       return matrix_at<T>(side.data, index, side.batch_step);
                     };
                     gemm(CblasColMajor, form(p.a), form(p.b), p.m, p.n, p.k, factor(scale),
                          at(p.a), p.a.column_step, at(p.b), p.b.column_step, factor(kept), at(p.c),
                          p.c.column_step);
                   }
                 });
  }

  void cholesky(const Systems& s) override {
    with_routine(s.dtype, LAPACKE_spotrf_work, LAPACKE_dpotrf_work, LAPACKE_cpotrf_work,
                 LAPACKE_zpotrf_work, [&]<typename T>(T, auto potrf) {
                   for (int64_t index = 0; index < s.batch; ++index) {
                     s.failures[index] = potrf(LAPACK_COL_MAJOR, 'L', s.n,
                                               matrix_at<T>(s.a, index * s.n, s.n), s.n);
                   }
                 });
  }

  void solve(const Systems& s) override {
    std::vector<lapack_int> pivots(s.n);
    with_routine(s.dtype, LAPACKE_sgesv_work, LAPACKE_dgesv_work, LAPACKE_cgesv_work,
                 LAPACKE_zgesv_work, [&]<typename T>(T, auto gesv) {
                   for (int64_t index = 0; index < s.batch; ++index) {
                     s.failures[index] =
                         gesv(LAPACK_COL_MAJOR, s.n, s.columns, matrix_at<T>(s.a, index * s.n, s.n),
                              s.n, pivots.data(), matrix_at<T>(s.b, index * s.n, s.columns), s.n);
                   }
                 });
  }

  void solve_triangular(const Systems& s, bool is_upper, bool has_unit_diagonal) override {
    with_routine(s.dtype, cblas_strsm, cblas_dtrsm, cblas_ctrsm, cblas_ztrsm,
                 [&]<typename T>(T one, auto trsm) {
                   for (int64_t index = 0; index < s.batch; ++index) {
                     trsm(CblasColMajor, CblasLeft, is_upper ? CblasUpper : CblasLower,
                          CblasNoTrans, has_unit_diagonal ? CblasUnit : CblasNonUnit, s.n,
                          s.columns, factor(one), matrix_at<T>(s.a, index * s.n, s.n), s.n,
                          matrix_at<T>(s.b, index * s.n, s.columns), s.n);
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
