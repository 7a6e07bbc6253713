// This file fakes the calls of cuBLAS, cuSOLVER and cuFFT that the library makes, as plain loops
// that follow their manuals.

#include <cublas_v2.h>
#include <cufft.h>
#include <cusolverDn.h>
#include <dlfcn.h>

#include <algorithm>
#include <complex>
#include <numbers>

#include "shardtensor/kernels/cuda/vendor.h"
#include "tests/fake_cuda/handle.h"
#include "tests/fake_cuda/machine.h"

namespace shardtensor::test {
namespace {

using Number = std::complex<double>;

struct FakePlan : Handle {
  int64_t n = 0;
  int64_t lines = 0;
  cufftType type = CUFFT_C2C;
  void* workspace = nullptr;
};

std::map<cufftHandle, FakePlan> plans;
cufftHandle plans_made = 0;

// A matrix is column-major.
struct Matrix {
  Number get(int64_t row, int64_t column) const {
    const int64_t at = start + row + column * step;
    if (type == CUDA_R_16F) return float{static_cast<const Float16*>(data)[at]};
    if (type == CUDA_R_16BF) return float{static_cast<const BFloat16*>(data)[at]};
    if (type == CUDA_R_32F) return static_cast<const float*>(data)[at];
    if (type == CUDA_R_64F) return static_cast<const double*>(data)[at];
    if (type == CUDA_C_32F) return static_cast<const std::complex<float>*>(data)[at];
    return static_cast<const Number*>(data)[at];
  }

  void set(int64_t row, int64_t column, Number value) const {
    const int64_t at = start + row + column * step;
    void* memory = const_cast<void*>(data);
    if (type == CUDA_R_32F) static_cast<float*>(memory)[at] = static_cast<float>(value.real());
    if (type == CUDA_R_64F) static_cast<double*>(memory)[at] = value.real();
    if (type == CUDA_C_32F)
      static_cast<std::complex<float>*>(memory)[at] = std::complex<float>(value);
    if (type == CUDA_C_64F) static_cast<Number*>(memory)[at] = value;
  }

  void swap_rows(int64_t a, int64_t b, int64_t columns) const {
    for (int64_t column = 0; column < columns; ++column) {
      const Number first = get(a, column);
      set(a, column, get(b, column));
      set(b, column, first);
    }
  }

  const void* data;
  cudaDataType type;
  int64_t step = 0;
  int64_t start = 0;
};

cublasStatus_t multiply_batch(cublasHandle_t handle, cublasOperation_t a_form,
                              cublasOperation_t b_form, int m, int n, int k, Number factor,
                              const Matrix& a, int64_t a_step, const Matrix& b, int64_t b_step,
                              Number kept, const Matrix& c, int64_t c_step, int count) {
  const bool a_turns = a_form == CUBLAS_OP_T;
  const bool b_turns = b_form == CUBLAS_OP_T;
  if (a.step < (a_turns ? k : m) || b.step < (b_turns ? n : k) || c.step < m)
    return CUBLAS_STATUS_INVALID_VALUE;
  enqueue(handle, {a.data, b.data, c.data}, [=] {
    for (int64_t at = 0; at < int64_t{count} * m * n; ++at) {
      const int64_t i = at % m;
      const int64_t j = at / m % n;
      const int64_t index = at / m / n;
      const Matrix left = {a.data, a.type, a.step, index * a_step};
      const Matrix right = {b.data, b.type, b.step, index * b_step};
      Number total = 0;
      for (int l = 0; l < k; ++l) {
        total += (a_turns ? left.get(l, i) : left.get(i, l)) *
                 (b_turns ? right.get(j, l) : right.get(l, j));
      }
      const Matrix out = {c.data, c.type, c.step, index * c_step};
      out.set(i, j, (kept == 0.0 ? 0 : kept * out.get(i, j)) + factor * total);
    }
  });
  return CUBLAS_STATUS_SUCCESS;
}

void substitute(const Matrix& a, const Matrix& b, int64_t n, int64_t columns, bool is_upper,
                bool is_unit) {
  for (int64_t column = 0; column < columns; ++column) {
    for (int64_t done = 0; done < n; ++done) {
      const int64_t row = is_upper ? n - 1 - done : done;
      Number rest = b.get(row, column);
      for (int64_t k = is_upper ? row + 1 : 0; k < (is_upper ? n : row); ++k)
        rest -= a.get(row, k) * b.get(k, column);
      b.set(row, column, is_unit ? rest : rest / a.get(row, row));
    }
  }
}

cufftResult transform(cufftHandle handle, cufftType type, Matrix in, Matrix out, int sign) {
  const Call call;
  const FakePlan& plan = plans.at(handle);
  call->require(plan.type == type, "a cuFFT plan of another type");
  const int64_t n = plan.n;
  in.step = type == CUFFT_C2R || type == CUFFT_Z2D ? n / 2 + 1 : n;
  out.step = type == CUFFT_R2C || type == CUFFT_D2Z ? n / 2 + 1 : n;
  enqueue(static_cast<const Handle*>(&plan), {in.data, out.data, plan.workspace},
          [=, lines = plan.lines] {
            for (int64_t line = 0; line < lines; ++line) {
              for (int64_t k = 0; k < out.step; ++k) {
                Number total = 0;
                for (int64_t j = 0; j < n; ++j) {
                  total +=
                      (j < in.step ? in.get(j, line) : std::conj(in.get(n - j, line))) *
                      std::polar(1.0, sign * 2 * std::numbers::pi * static_cast<double>(j * k % n) /
                                          static_cast<double>(n));
                }
                out.set(k, line, total);
              }
            }
          });
  return CUFFT_SUCCESS;
}

constexpr size_t kWorkspaceBytes = 64;

}  // namespace
}  // namespace shardtensor::test

void* shardtensor::internal::cuda::vendor_function(const char* /*library*/, const char* name) {
  Dl_info own = {};
  dladdr(&test::plans, &own);
  return dlsym(dlopen(own.dli_fname, RTLD_NOW | RTLD_NOLOAD), name);
}

using namespace shardtensor::test;

// NOLINTBEGIN(readability-identifier-naming,readability-inconsistent-declaration-parameter-name,bugprone-macro-parentheses)

cublasStatus_t cublasCreate(cublasHandle_t* handle) {
  *handle = reinterpret_cast<cublasHandle_t>(new Handle);
  return CUBLAS_STATUS_SUCCESS;
}

cublasStatus_t cublasSetStream(cublasHandle_t handle, cudaStream_t stream) {
  reinterpret_cast<Handle*>(handle)->stream = stream;
  return CUBLAS_STATUS_SUCCESS;
}

#define SHARDTENSOR_BLAS(T, type, gemm, trsm)                                                      \
  cublasStatus_t gemm(cublasHandle_t handle, cublasOperation_t a_form, cublasOperation_t b_form,   \
                      int m, int n, int k, const T* alpha, const T* a, int lda, long long a_step,  \
                      const T* b, int ldb, long long b_step, const T* beta, T* c, int ldc,         \
                      long long c_step, int count) {                                               \
    return multiply_batch(handle, a_form, b_form, m, n, k, Matrix{alpha, type}.get(0, 0),          \
                          {a, type, lda}, a_step, {b, type, ldb}, b_step,                          \
                          Matrix{beta, type}.get(0, 0), {c, type, ldc}, c_step, count);            \
  }                                                                                                \
  cublasStatus_t trsm(cublasHandle_t handle, cublasSideMode_t side, cublasFillMode_t part,         \
                      cublasOperation_t form, cublasDiagType_t diagonal, int m, int n,             \
                      const T* alpha, const T* a, int lda, T* b, int ldb) {                        \
    if (side != CUBLAS_SIDE_LEFT || form != CUBLAS_OP_N || Matrix{alpha, type}.get(0, 0) != 1.0) { \
      return CUBLAS_STATUS_NOT_SUPPORTED;                                                          \
    }                                                                                              \
    enqueue(handle, {a, b}, [=] {                                                                  \
      substitute({a, type, lda}, {b, type, ldb}, m, n, part == CUBLAS_FILL_MODE_UPPER,             \
                 diagonal == CUBLAS_DIAG_UNIT);                                                    \
    });                                                                                            \
    return CUBLAS_STATUS_SUCCESS;                                                                  \
  }

SHARDTENSOR_BLAS(float, CUDA_R_32F, cublasSgemmStridedBatched, cublasStrsm)
SHARDTENSOR_BLAS(double, CUDA_R_64F, cublasDgemmStridedBatched, cublasDtrsm)
SHARDTENSOR_BLAS(cuComplex, CUDA_C_32F, cublasCgemmStridedBatched, cublasCtrsm)
SHARDTENSOR_BLAS(cuDoubleComplex, CUDA_C_64F, cublasZgemmStridedBatched, cublasZtrsm)

cublasStatus_t cublasGemmStridedBatchedEx(
    cublasHandle_t handle, cublasOperation_t a_form, cublasOperation_t b_form, int m, int n, int k,
    const void* alpha, const void* a, cudaDataType a_type, int lda, long long a_step, const void* b,
    cudaDataType b_type, int ldb, long long b_step, const void* beta, void* c, cudaDataType c_type,
    int ldc, long long c_step, int count, cublasComputeType_t compute, cublasGemmAlgo_t) {
  // The library would fall back on float32 if it were told that this is not supported.
  if ((a_type != CUDA_R_16F && a_type != CUDA_R_16BF) || b_type != a_type || c_type != CUDA_R_32F ||
      compute != CUBLAS_COMPUTE_32F)
    return CUBLAS_STATUS_INVALID_VALUE;
  return multiply_batch(handle, a_form, b_form, m, n, k, Matrix{alpha, c_type}.get(0, 0),
                        {a, a_type, lda}, a_step, {b, b_type, ldb}, b_step,
                        Matrix{beta, c_type}.get(0, 0), {c, c_type, ldc}, c_step, count);
}

cusolverStatus_t cusolverDnCreate(cusolverDnHandle_t* handle) {
  *handle = reinterpret_cast<cusolverDnHandle_t>(new Handle);
  return CUSOLVER_STATUS_SUCCESS;
}

cusolverStatus_t cusolverDnCreateParams(cusolverDnParams_t* parameters) {
  *parameters = reinterpret_cast<cusolverDnParams_t>(&plans);
  return CUSOLVER_STATUS_SUCCESS;
}

cusolverStatus_t cusolverDnSetStream(cusolverDnHandle_t handle, cudaStream_t stream) {
  reinterpret_cast<Handle*>(handle)->stream = stream;
  return CUSOLVER_STATUS_SUCCESS;
}

cusolverStatus_t cusolverDnXpotrf_bufferSize(cusolverDnHandle_t, cusolverDnParams_t,
                                             cublasFillMode_t, int64_t, cudaDataType, const void*,
                                             int64_t, cudaDataType, size_t* bytes,
                                             size_t* host_bytes) {
  *bytes = *host_bytes = kWorkspaceBytes;
  return CUSOLVER_STATUS_SUCCESS;
}

cusolverStatus_t cusolverDnXpotrf(cusolverDnHandle_t handle, cusolverDnParams_t,
                                  cublasFillMode_t part, int64_t n, cudaDataType type, void* data,
                                  int64_t step, cudaDataType, void* workspace, size_t, void* host,
                                  size_t, int* info) {
  if (part != CUBLAS_FILL_MODE_LOWER || host == nullptr) return CUSOLVER_STATUS_INVALID_VALUE;
  enqueue(handle, {data, workspace, info}, [=, a = Matrix{data, type, step}] {
    *info = 0;
    for (int64_t j = 0; j < n; ++j) {
      for (int64_t i = j; i < n; ++i) {
        Number rest = a.get(i, j);
        for (int64_t k = 0; k < j; ++k) rest -= a.get(i, k) * std::conj(a.get(j, k));
        if (i == j && !(rest.real() > 0)) *info = static_cast<int>(j) + 1;
        a.set(i, j, i == j ? std::sqrt(rest.real()) : rest / a.get(j, j));
      }
    }
  });
  return CUSOLVER_STATUS_SUCCESS;
}

cusolverStatus_t cusolverDnXgetrf_bufferSize(cusolverDnHandle_t, cusolverDnParams_t, int64_t,
                                             int64_t, cudaDataType, const void*, int64_t,
                                             cudaDataType, size_t* bytes, size_t* host_bytes) {
  *bytes = *host_bytes = kWorkspaceBytes;
  return CUSOLVER_STATUS_SUCCESS;
}

cusolverStatus_t cusolverDnXgetrf(cusolverDnHandle_t handle, cusolverDnParams_t, int64_t, int64_t n,
                                  cudaDataType type, void* data, int64_t step, int64_t* pivots,
                                  cudaDataType, void* workspace, size_t, void*, size_t, int* info) {
  enqueue(handle, {data, pivots, workspace, info}, [=, a = Matrix{data, type, step}] {
    *info = 0;
    for (int64_t j = 0; j < n; ++j) {
      int64_t best = j;
      for (int64_t i = j; i < n; ++i)
        best = std::abs(a.get(i, j)) > std::abs(a.get(best, j)) ? i : best;
      pivots[j] = best + 1;
      a.swap_rows(j, best, n);
      if (a.get(j, j) == 0.0) *info = static_cast<int>(j) + 1;
      for (int64_t i = j + 1; i < n; ++i) {
        a.set(i, j, a.get(i, j) / a.get(j, j));
        for (int64_t k = j + 1; k < n; ++k) a.set(i, k, a.get(i, k) - a.get(i, j) * a.get(j, k));
      }
    }
  });
  return CUSOLVER_STATUS_SUCCESS;
}

cusolverStatus_t cusolverDnXgetrs(cusolverDnHandle_t handle, cusolverDnParams_t,
                                  cublasOperation_t form, int64_t n, int64_t columns,
                                  cudaDataType type, const void* data, int64_t step,
                                  const int64_t* pivots, cudaDataType, void* sides,
                                  int64_t side_step, int* info) {
  if (form != CUBLAS_OP_N) return CUSOLVER_STATUS_NOT_SUPPORTED;
  enqueue(handle, {data, pivots, sides, info},
          [=, a = Matrix{data, type, step}, b = Matrix{sides, type, side_step}] {
            *info = 0;
            for (int64_t j = 0; j < n; ++j) b.swap_rows(j, pivots[j] - 1, columns);
            substitute(a, b, n, columns, /*is_upper=*/false, /*is_unit=*/true);
            substitute(a, b, n, columns, /*is_upper=*/true, /*is_unit=*/false);
          });
  return CUSOLVER_STATUS_SUCCESS;
}

cufftResult cufftCreate(cufftHandle* handle) {
  const Call call;
  plans[*handle = ++plans_made] = {};
  return CUFFT_SUCCESS;
}

cufftResult cufftDestroy(cufftHandle handle) {
  const Call call;
  return plans.erase(handle) == 1 ? CUFFT_SUCCESS : CUFFT_INVALID_PLAN;
}

cufftResult cufftSetAutoAllocation(cufftHandle, int) { return CUFFT_SUCCESS; }

cufftResult cufftMakePlanMany64(cufftHandle handle, int rank, long long* n, long long* in_shape,
                                long long, long long, long long* out_shape, long long, long long,
                                cufftType type, long long lines, size_t* bytes) {
  if (rank != 1 || in_shape != nullptr || out_shape != nullptr) return CUFFT_NOT_SUPPORTED;
  if (*n < 1 || lines < 1) return CUFFT_INVALID_SIZE;
  const Call call;
  plans.at(handle) = {{}, *n, lines, type};
  *bytes = kWorkspaceBytes;
  return CUFFT_SUCCESS;
}

cufftResult cufftSetStream(cufftHandle handle, cudaStream_t stream) {
  const Call call;
  plans.at(handle).stream = stream;
  return CUFFT_SUCCESS;
}

cufftResult cufftSetWorkArea(cufftHandle handle, void* workspace) {
  const Call call;
  plans.at(handle).workspace = workspace;
  return CUFFT_SUCCESS;
}

cufftResult cufftExecC2C(cufftHandle plan, cufftComplex* in, cufftComplex* out, int sign) {
  return transform(plan, CUFFT_C2C, {in, CUDA_C_32F}, {out, CUDA_C_32F}, sign);
}

cufftResult cufftExecR2C(cufftHandle plan, cufftReal* in, cufftComplex* out) {
  return transform(plan, CUFFT_R2C, {in, CUDA_R_32F}, {out, CUDA_C_32F}, -1);
}

cufftResult cufftExecC2R(cufftHandle plan, cufftComplex* in, cufftReal* out) {
  return transform(plan, CUFFT_C2R, {in, CUDA_C_32F}, {out, CUDA_R_32F}, 1);
}

cufftResult cufftExecZ2Z(cufftHandle plan, cufftDoubleComplex* in, cufftDoubleComplex* out,
                         int sign) {
  return transform(plan, CUFFT_Z2Z, {in, CUDA_C_64F}, {out, CUDA_C_64F}, sign);
}

cufftResult cufftExecD2Z(cufftHandle plan, cufftDoubleReal* in, cufftDoubleComplex* out) {
  return transform(plan, CUFFT_D2Z, {in, CUDA_R_64F}, {out, CUDA_C_64F}, -1);
}

cufftResult cufftExecZ2D(cufftHandle plan, cufftDoubleComplex* in, cufftDoubleReal* out) {
  return transform(plan, CUFFT_Z2D, {in, CUDA_C_64F}, {out, CUDA_R_64F}, 1);
}

// NOLINTEND(readability-identifier-naming,readability-inconsistent-declaration-parameter-name,bugprone-macro-parentheses)
