#pragma once

// The calls that go to a device's numerical libraries.

#include <array>
#include <cstddef>
#include <cstdint>

#include "shardtensor/base/dtype.h"
#include "shardtensor/base/stream.h"

namespace shardtensor::internal {

struct Scaling {
  double scale = 1;
  /// Whether a product is added to its target.
  bool accumulates = false;
};

/// BLAS and LAPACK over batches, in float32, float64, complex64 or complex128. No size is 0 or
/// beyond an `int`. On a GPU the work goes on the problem's stream.
class Algebra {
 public:
  /// Column-major. Steps are in elements.
  struct Matrices {
    std::byte* data;
    int column_step;
    int64_t batch_step;
    bool is_transposed = false;
  };

  /// c = scale a b, where a is m by k and b is k by n once they are transposed.
  struct Product {
    Stream stream;
    DType dtype;
    int64_t batch;
    int m;
    int n;
    int k;
    Matrices a;
    Matrices b;
    Matrices c;
    Scaling scaling = {};
  };

  /// Compact column-major matrices: `a` is n by n, and `b` is n by `columns`.
  struct Systems {
    Stream stream;
    DType dtype;
    int64_t batch;
    int n;
    int columns;
    std::byte* a;
    std::byte* b;
    /// One per matrix, set to other than 0 where it cannot be factorised.
    int* failures;
  };

  virtual void multiply(const Product& product) = 0;
  /// Overwrites the lower triangle of `a`, which alone it reads, with its Cholesky factor.
  virtual void cholesky(const Systems& systems) = 0;
  /// Overwrites `b` with the solution, and spoils `a`.
  virtual void solve(const Systems& systems) = 0;
  /// Overwrites `b` with the solution. Sets no failures.
  virtual void solve_triangular(const Systems& systems, bool is_upper, bool has_unit_diagonal) = 0;

 protected:
  ~Algebra() = default;
};

enum class TransformKind : uint8_t { kForward, kBackward, kFromReal, kToReal };

/// Unscaled Fourier transforms of compact lines, for a GPU. `n` is the length of the full line;
/// that of its half spectrum is n / 2 + 1. Both buffers are aligned as complex numbers.
struct Transforms {
  TransformKind kind;
  bool is_double;
  int64_t n;
  int64_t lines;
  std::byte* input;  ///< May be spoilt.
  std::byte* output;
};

enum class ConvolutionPass : uint8_t {
  kForward,   ///< Sets the output.
  kToInput,   ///< Sets the input to the adjoint of that.
  kToWeight,  ///< Adds the adjoint to the weight.
};

/// With no padding, in 1 to 3 `dims`.
struct ConvolutionShape {
  int64_t output(int dim) const {
    return (input[dim] - (taps[dim] - 1) * dilation[dim] - 1) / stride[dim] + 1;
  }

  friend bool operator==(const ConvolutionShape&, const ConvolutionShape&) = default;

  int dims;
  int64_t batch;
  int64_t input_channels;
  int64_t output_channels;
  int64_t groups;
  std::array<int64_t, 3> input = {};
  std::array<int64_t, 3> taps = {};
  std::array<int64_t, 3> stride = {};
  std::array<int64_t, 3> dilation = {};
};

/// For a GPU, on compact tensors whose sizes fit an `int`.
struct Convolution {
  ConvolutionPass pass;
  ConvolutionShape shape;
  float* input;
  float* weight;
  float* output;
};

}  // namespace shardtensor::internal
