#include <cublas_v2.h>
#include <cusolverDn.h>

#include <map>
#include <mutex>
#include <vector>

#include "shardtensor/kernels/cuda/current_device.h"
#include "shardtensor/kernels/cuda/vendor.h"

#define CUBLAS(function) SHARDTENSOR_VENDOR("libcublas", CUBLAS_VER_MAJOR, function)
#define CUSOLVER(function) SHARDTENSOR_VENDOR("libcusolver", CUSOLVER_VER_MAJOR, function)

namespace shardtensor::internal::cuda {
namespace {

template <typename Real>
using CudaComplex = std::conditional_t<std::is_same_v<Real, float>, cuComplex, cuDoubleComplex>;

template <typename T>
T real_as(double value) {
  if constexpr (std::is_floating_point_v<T>) {
    return static_cast<T>(value);
  } else {
    return {static_cast<decltype(T::x)>(value), 0};
  }
}

// The header overloads this function for C++, so its type has to be spelt out.
using GemmStridedBatchedEx = cublasStatus_t(cublasHandle_t, cublasOperation_t, cublasOperation_t,
                                            int, int, int, const void*, const void*, cudaDataType,
                                            int, long long, const void*, cudaDataType, int,
                                            long long, const void*, void*, cudaDataType, int,
                                            long long, int, cublasComputeType_t, cublasGemmAlgo_t);
static_assert(requires { static_cast<GemmStridedBatchedEx*>(&cublasGemmStridedBatchedEx); });

cublasOperation_t blas_form(const Algebra::Matrices& matrices) {
  return matrices.is_transposed ? CUBLAS_OP_T : CUBLAS_OP_N;
}

// This struct locates the matrices of a batch for cuSOLVER's untyped calls.
struct MatrixBatch {
  explicit MatrixBatch(const Algebra::Systems& given) : systems(given) {
    with_routine<CudaComplex>(systems.dtype, CUDA_R_32F, CUDA_R_64F, CUDA_C_32F, CUDA_C_64F,
                              [&](auto one, cudaDataType chosen) {
                                type = chosen;
                                column_bytes = systems.n * int64_t{sizeof one};
                              });
  }

  std::byte* a(int64_t index) const { return systems.a + index * systems.n * column_bytes; }
  std::byte* b(int64_t index) const { return systems.b + index * systems.columns * column_bytes; }

  const Algebra::Systems& systems;
  cudaDataType type = CUDA_R_32F;
  int64_t column_bytes = 0;
};

class AlgebraCalls final : public Algebra {
 public:
  explicit AlgebraCalls(Driver& driver) : driver_(driver) {}

  void multiply(const Product& p) override {
    const LockedHandles locked(*this, p.stream);
    with_routine<CudaComplex>(p.dtype, CUBLAS(cublasSgemmStridedBatched),
                              CUBLAS(cublasDgemmStridedBatched), CUBLAS(cublasCgemmStridedBatched),
                              CUBLAS(cublasZgemmStridedBatched), [&]<typename T>(T one, auto gemm) {
                                const T scale = real_as<T>(p.scaling.scale);
                                const T kept = p.scaling.accumulates ? one : T();
                                const auto data = [](const Matrices& matrices) {
                                  return reinterpret_cast<T*>(matrices.data);
                                };
                                gemm(locked.blas(), blas_form(p.a), blas_form(p.b), p.m, p.n, p.k,
                                     &scale, data(p.a), p.a.column_step, p.a.batch_step, data(p.b),
                                     p.b.column_step, p.b.batch_step, &kept, data(p.c),
                                     p.c.column_step, p.c.batch_step, static_cast<int>(p.batch));
                              });
  }

  bool multiply_halves(const Product& p) override {
    const LockedHandles locked(*this, p.stream);
    const VendorCall<GemmStridedBatchedEx> gemm = {CUBLAS(cublasCreate).library,
                                                   "cublasGemmStridedBatchedEx"};
    const cudaDataType type = p.dtype == DType::kFloat16 ? CUDA_R_16F : CUDA_R_16BF;
    const float one = 1;
    const float zero = 0;
    const cublasStatus_t status =
        gemm.status(locked.blas(), blas_form(p.a), blas_form(p.b), p.m, p.n, p.k, &one, p.a.data,
                    type, p.a.column_step, p.a.batch_step, p.b.data, type, p.b.column_step,
                    p.b.batch_step, &zero, p.c.data, CUDA_R_32F, p.c.column_step, p.c.batch_step,
                    static_cast<int>(p.batch), CUBLAS_COMPUTE_32F, CUBLAS_GEMM_DEFAULT);
    // An older GPU may lack the dtype.
    if (status == CUBLAS_STATUS_NOT_SUPPORTED || status == CUBLAS_STATUS_ARCH_MISMATCH)
      return false;
    gemm.check(status);
    return true;
  }

  void cholesky(const Systems& s) override {
    const LockedHandles locked(*this, s.stream);
    const MatrixBatch batch(s);
    Handles& handles = locked.with_solver();
    size_t bytes = 0;
    size_t host_bytes = 0;
    CUSOLVER(cusolverDnXpotrf_bufferSize)(handles.solver, handles.parameters,
                                          CUBLAS_FILL_MODE_LOWER, s.n, batch.type, s.a, s.n,
                                          batch.type, &bytes, &host_bytes);
    const Workspace workspace(driver_, bytes, s.stream);
    for (int64_t index = 0; index < s.batch; ++index) {
      CUSOLVER(cusolverDnXpotrf)(handles.solver, handles.parameters, CUBLAS_FILL_MODE_LOWER, s.n,
                                 batch.type, batch.a(index), s.n, batch.type, workspace.data(),
                                 bytes, handles.host_space(host_bytes), host_bytes,
                                 s.failures + index);
    }
  }

  void solve(const Systems& s) override {
    const LockedHandles locked(*this, s.stream);
    const MatrixBatch batch(s);
    Handles& handles = locked.with_solver();
    size_t bytes = 0;
    size_t host_bytes = 0;
    CUSOLVER(cusolverDnXgetrf_bufferSize)(handles.solver, handles.parameters, s.n, s.n, batch.type,
                                          s.a, s.n, batch.type, &bytes, &host_bytes);
    const Workspace workspace(driver_, bytes, s.stream);
    // After the pivots comes the status of the substitution, which only bad arguments would set.
    const Workspace integers(driver_, (s.n + size_t{1}) * sizeof(int64_t), s.stream);
    auto* pivots = reinterpret_cast<int64_t*>(integers.data());
    for (int64_t index = 0; index < s.batch; ++index) {
      CUSOLVER(cusolverDnXgetrf)(handles.solver, handles.parameters, s.n, s.n, batch.type,
                                 batch.a(index), s.n, pivots, batch.type, workspace.data(), bytes,
                                 handles.host_space(host_bytes), host_bytes, s.failures + index);
      CUSOLVER(cusolverDnXgetrs)(handles.solver, handles.parameters, CUBLAS_OP_N, s.n, s.columns,
                                 batch.type, batch.a(index), s.n, pivots, batch.type,
                                 batch.b(index), s.n, reinterpret_cast<int*>(pivots + s.n));
    }
  }

  void solve_triangular(const Systems& s, bool is_upper, bool has_unit_diagonal) override {
    const LockedHandles locked(*this, s.stream);
    const MatrixBatch batch(s);
    with_routine<CudaComplex>(
        s.dtype, CUBLAS(cublasStrsm), CUBLAS(cublasDtrsm), CUBLAS(cublasCtrsm), CUBLAS(cublasZtrsm),
        [&]<typename T>(T one, auto trsm) {
          for (int64_t index = 0; index < s.batch; ++index) {
            trsm(locked.blas(), CUBLAS_SIDE_LEFT,
                 is_upper ? CUBLAS_FILL_MODE_UPPER : CUBLAS_FILL_MODE_LOWER, CUBLAS_OP_N,
                 has_unit_diagonal ? CUBLAS_DIAG_UNIT : CUBLAS_DIAG_NON_UNIT, s.n, s.columns, &one,
                 reinterpret_cast<T*>(batch.a(index)), s.n, reinterpret_cast<T*>(batch.b(index)),
                 s.n);
          }
        });
  }

 private:
  // Each GPU has one set of handles, which lasts as long as the process.
  struct Handles {
    std::byte* host_space(size_t bytes) {
      if (host.size() < bytes) host.resize(bytes);
      return host.data();
    }

    std::mutex mutex;
    cublasHandle_t blas = nullptr;
    cusolverDnHandle_t solver = nullptr;
    cusolverDnParams_t parameters = nullptr;
    std::vector<std::byte> host;
  };

  // This class gives one call the sole use of a GPU's handles.
  class LockedHandles {
   public:
    LockedHandles(AlgebraCalls& calls, Stream stream)
        : current_(stream.device),
          stream_(stream),
          handles_(calls.handles_of(stream.device)),
          lock_(handles_.mutex) {}

    cublasHandle_t blas() const {
      if (handles_.blas == nullptr) CUBLAS(cublasCreate)(&handles_.blas);
      CUBLAS(cublasSetStream)(handles_.blas, stream_.handle);
      return handles_.blas;
    }

    Handles& with_solver() const {
      if (handles_.solver == nullptr) CUSOLVER(cusolverDnCreate)(&handles_.solver);
      if (handles_.parameters == nullptr) CUSOLVER(cusolverDnCreateParams)(&handles_.parameters);
      CUSOLVER(cusolverDnSetStream)(handles_.solver, stream_.handle);
      return handles_;
    }

   private:
    CurrentDevice current_;
    Stream stream_;
    Handles& handles_;
    std::lock_guard<std::mutex> lock_;
  };

  Handles& handles_of(Device device) {
    const std::lock_guard lock(mutex_);
    return handles_[device.index];
  }

  Driver& driver_;
  std::mutex mutex_;
  std::map<int, Handles> handles_;
};

}  // namespace

Algebra& algebra_calls(Driver& driver) {
  static auto* calls = new AlgebraCalls(driver);
  return *calls;
}

}  // namespace shardtensor::internal::cuda
