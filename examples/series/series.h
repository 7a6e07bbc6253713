#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "shardtensor/core/shard_tensor.h"

namespace examples {

/// Half-open.
struct Rows {
  int64_t start;
  int64_t stop;
};

/// The same on every rank, but for the names.
struct Series {
  /// What --data names, or else the built-in series, split and standardised. Collective.
  static Series from_flags(const shardtensor::DeviceMesh& mesh, shardtensor::DType dtype);
  /// The file that defines those flags.
  static const char* flags_file();

  int64_t channels() const { return values.shape()[0]; }
  int64_t rows() const { return values.shape()[1]; }

  /// From standard units, [channels, rows], to the data's own, as float64 on the CPU.
  shardtensor::Tensor restored(const shardtensor::Tensor& standard) const;

  /// On rank 0 only.
  std::vector<std::string> names;
  /// Float64 [channels, rows] on the CPU, with NaN for what is missing.
  shardtensor::Tensor original;
  /// Those less each channel's training mean, over its deviation, on the mesh's device.
  shardtensor::Tensor values;
  bool has_gaps = false;
  std::vector<double> means;
  std::vector<double> deviations;
  Rows training = {};
  Rows validation = {};
  Rows test = {};
};

/// [starts, channels, length], as in `spec`, from `values` of [channels, rows]. Each rank copies
/// only its own.
shardtensor::ShardTensor windows_at(const shardtensor::Tensor& values,
                                    std::span<const int64_t> starts,
                                    const shardtensor::ShardSpec& spec);

/// The first rows of all windows of `length` within `rows`, `stride` apart. Throws if there is
/// none.
std::vector<int64_t> window_starts(const char* part, Rows rows, int64_t length, int64_t stride = 1);

}  // namespace examples
