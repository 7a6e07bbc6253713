#pragma once

#include <string>
#include <string_view>

#include "shardtensor/base/dtype.h"
#include "shardtensor/base/shape.h"

namespace shardtensor::internal {

/// What the Python dictionary at the start of a .npy file says.
struct NpyHeader {
  DType dtype = DType::kFloat64;
  Shape shape = {};
  bool is_column_major = false;
  bool is_byte_swapped = false;  ///< Against this machine's order.
};

/// Throws `kIo` with what is wrong, as the rest of a sentence about the file.
NpyHeader parse_npy_header(std::string_view text);

/// The dictionary for a row-major array in this machine's byte order.
std::string format_npy_header(DType dtype, const Shape& shape);

}  // namespace shardtensor::internal
