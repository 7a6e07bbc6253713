#pragma once

#include <shardtensor/shardtensor.h>

#include <cstdint>
#include <string>

namespace heat {

/// The diffusivity, in cells squared per step. The scheme is stable up to 0.25.
inline constexpr double kAlpha = 0.2;

/// The built-in field after `steps` steps, in closed form: it is a sum of waves, and each step
/// scales each wave by a known factor.
shardtensor::Tensor exact_field(int64_t size, int64_t steps);

/// A 2-D array of real numbers from a .npy file, as float64.
shardtensor::Tensor load_field(const std::string& path);

/// Throws if `path` is no place for the result, before any time is spent on that.
void check_output(const std::string& path);

/// Writes `path`, and a PNG beside it, whose path it returns.
std::string save_field(const std::string& path, const shardtensor::Tensor& field);

}  // namespace heat
