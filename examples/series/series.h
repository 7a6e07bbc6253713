#pragma once

#include <array>
#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "shardtensor/core/shard_tensor.h"

namespace examples {

/// A half-open range of rows.
struct Rows {
  int64_t start;
  int64_t stop;
};

/// A time series of several channels. It is the same on every rank, except for the names.
struct Series {
  /// Reads the file that --data names, or else makes the built-in series, and then splits and
  /// standardises it. Collective.
  static Series from_flags(const shardtensor::DeviceMesh& mesh, shardtensor::DType dtype);
  /// Returns the name of the source file that defines --data and its related flags.
  static const char* flags_file();

  int64_t channels() const { return values.shape()[0]; }
  int64_t rows() const { return values.shape()[1]; }

  /// Converts [channels, rows] from standard units to the data's own, as float64 on the CPU.
  shardtensor::Tensor restored(const shardtensor::Tensor& standard) const;

  /// Only rank 0 has the channels' names.
  std::vector<std::string> names;
  /// The data is float64 [channels, rows] on the CPU, with NaN for what is missing.
  shardtensor::Tensor original;
  /// This is the data in standard units, on the mesh's device. Each channel has had its training
  /// mean subtracted, and has been divided by its standard deviation.
  shardtensor::Tensor values;
  bool has_gaps = false;
  std::vector<double> means;
  std::vector<double> deviations;
  Rows training = {};
  Rows validation = {};
  Rows test = {};
};

/// Cuts windows out of `values`, which is [channels, rows]. The result is [starts, channels,
/// length], laid out by `spec`. Each rank copies only its own windows.
shardtensor::ShardTensor windows_at(const shardtensor::Tensor& values,
                                    std::span<const int64_t> starts,
                                    const shardtensor::ShardSpec& spec);

/// Returns the first rows of all windows of `length` within `rows`, `stride` apart. It throws if
/// there is none.
std::vector<int64_t> window_starts(const char* part, Rows rows, int64_t length, int64_t stride = 1);

}  // namespace examples
