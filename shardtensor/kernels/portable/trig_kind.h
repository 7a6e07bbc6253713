#pragma once

#include <cstdint>

namespace shardtensor::internal {

/// Names an unscaled sine or cosine transform, as SciPy and FFTW define them. Its result k is twice
/// the sum of x[j] * wave(2 * pi * (j + input_shift) * (k + output_shift) / period), in which the
/// samples that lie on a wall count half.
struct TrigKind {
  /// Returns the transform that undoes this one, apart from a factor of `period`.
  TrigKind inverse() const { return {is_sine, type == 2 ? 3 : type == 3 ? 2 : type}; }

  int64_t period(int64_t n) const { return 2 * (type != 1 ? n : is_sine ? n + 1 : n - 1); }
  /// These return twice the shifts, which are whole numbers.
  int twice_input_shift() const { return type % 2 == 0 ? 1 : is_sine ? 2 : 0; }
  int twice_output_shift() const { return inverse().twice_input_shift(); }
  /// Returns whether input `j` of `n` counts half.
  bool is_on_wall(int64_t j, int64_t n) const {
    return type % 2 == 1 && (2 * (j + (is_sine ? 1 : 0))) % period(n) == 0;
  }

  friend bool operator==(const TrigKind&, const TrigKind&) = default;

  bool is_sine;
  /// This is from 1 to 4.
  int type;
};

}  // namespace shardtensor::internal
