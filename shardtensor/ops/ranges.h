#pragma once

// Each of these factories fills a spec, of any shape unless it says otherwise, in row-major order.
// None communicates.

#include <optional>

#include "shardtensor/core/shard_tensor.h"

namespace shardtensor {

struct ArangeOptions {
  Scalar start = 0;
  Scalar step = 1;
  /// The default is int64 if `start` and `step` are integers. Otherwise it is float64, or
  /// complex128 if either is complex.
  std::optional<DType> dtype = {};
};

/// Returns `start`, `start + step` and so on.
ShardTensor arange(const ShardSpec& spec, const ArangeOptions& options = {});

struct LinspaceOptions {
  /// This says whether the last element is `stop`, or one step short of it.
  bool endpoint = true;
  DType dtype = DType::kFloat64;
};

ShardTensor linspace(const ShardSpec& spec, double start, double stop,
                     const LinspaceOptions& options = {});

struct EyeOptions {
  /// This is the offset of the diagonal, which is above the main one if positive.
  int64_t offset = 0;
  DType dtype = DType::kFloat64;
};

/// Returns identity matrices in the last two dimensions.
ShardTensor eye(const ShardSpec& spec, const EyeOptions& options = {});

struct FrequencyOptions {
  /// This is the distance between samples.
  double spacing = 1;
  DType dtype = DType::kFloat64;
};

/// Returns the frequencies of an `fft` with as many elements as `spec`.
ShardTensor fftfreq(const ShardSpec& spec, const FrequencyOptions& options = {});
/// Returns the frequencies of an `rfft` of length `n`, for which `spec` has n / 2 + 1 elements.
ShardTensor rfftfreq(const ShardSpec& spec, int64_t n, const FrequencyOptions& options = {});

}  // namespace shardtensor
