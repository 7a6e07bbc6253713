#pragma once

#include <string>
#include <vector>

#include "shardtensor/base/shape.h"

namespace shardtensor::internal {

/// Puts the texts of a row-major array of the shape `shown` in brackets and lines, as NumPy does.
/// A dimension that is longer in `whole` gets "..." in its middle.
std::string lay_out_array(const std::vector<std::string>& elements, const Shape& shown,
                          const Shape& whole, int line_width);

}  // namespace shardtensor::internal
