#pragma once

// These Fourier transforms use NumPy's signs, and are collective. Single and half precision give
// single precision, and all other dtypes give double.
//
// To transform a sharded dimension, the tensor is redistributed so that another dimension is
// sharded instead, and the result is left that way. So `fftn` of [Shard(0)] is [Shard(1)], and
// `ifftn` of that is [Shard(0)] again.

#include <optional>

#include "shardtensor/ops/operand.h"

namespace shardtensor {

/// Says which direction is divided by the length. `kOrtho` divides both by its square root.
enum class FftNorm : uint8_t { kBackward, kOrtho, kForward };

struct FftOptions {
  /// This is the length in space. The input is cut short or padded with zeros to suit it. By
  /// default it is the input's, or for `irfft` twice that less 2.
  std::optional<int64_t> n = {};
  int dim = -1;
  FftNorm norm = FftNorm::kBackward;
};

struct FftnOptions {
  /// This has one length for each of `dims`, or none.
  Shape n = {};
  /// By default all dimensions are transformed or, if `n` is given, as many of the last as it has
  /// lengths.
  Dims dims = {};
  FftNorm norm = FftNorm::kBackward;
};

ShardTensor fft(const ShardTensor& x, const FftOptions& options = {});
ShardTensor ifft(const ShardTensor& x, const FftOptions& options = {});
/// `rfft` takes real numbers to the n / 2 + 1 non-negative frequencies, and `irfft` takes them
/// back.
ShardTensor rfft(const ShardTensor& x, const FftOptions& options = {});
ShardTensor irfft(const ShardTensor& x, const FftOptions& options = {});

ShardTensor fftn(const ShardTensor& x, const FftnOptions& options = {});
ShardTensor ifftn(const ShardTensor& x, const FftnOptions& options = {});
/// These two halve the last of `dims`.
ShardTensor rfftn(const ShardTensor& x, const FftnOptions& options = {});
ShardTensor irfftn(const ShardTensor& x, const FftnOptions& options = {});

}  // namespace shardtensor
