#pragma once

#include <shardtensor/shardtensor.h>

#include <cstdint>
#include <string>

namespace heat {

/// This is the diffusivity, in cells squared per step. The scheme is stable up to 0.25.
inline constexpr double kAlpha = 0.2;

/// Returns the built-in field after `steps` steps, in closed form. The field is a sum of waves, and
/// each step scales each wave by a known factor.
shardtensor::Tensor exact_field(int64_t size, int64_t steps);

/// Reads a 2-D array of real numbers from a .npy file, as float64.
shardtensor::Tensor load_field(const std::string& path);

/// Throws if the result could not be written to `path`, so that no time is spent on computing it.
void check_output(const std::string& path);

/// Writes the field to `path` and as a PNG beside it, and returns the PNG's path.
std::string save_field(const std::string& path, const shardtensor::Tensor& field);

}  // namespace heat
