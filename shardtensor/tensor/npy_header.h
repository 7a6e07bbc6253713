#pragma once

#include <absl/functional/function_ref.h>

#include <span>
#include <string>
#include <string_view>

#include "shardtensor/base/dtype.h"
#include "shardtensor/base/export.h"
#include "shardtensor/base/shape.h"

namespace shardtensor::internal {

/// This struct holds what the Python dictionary at the start of a .npy file says.
struct NpyHeader {
  DType dtype = DType::kFloat64;
  Shape shape = {};
  bool is_column_major = false;
  /// This says whether the byte order differs from this machine's.
  bool is_byte_swapped = false;
};

// The functions below throw `kIo`. Each message is the rest of a sentence whose subject is the
// file.

/// Reads all that precedes the elements. `read` returns fewer bytes than asked only at the end.
SHARDTENSOR_EXPORT NpyHeader
read_npy_header(absl::FunctionRef<int64_t(char* data, int64_t bytes)> read);

/// Sets the dtype and the byte order from NumPy's text for them, such as "<f8".
SHARDTENSOR_EXPORT void parse_npy_type(std::string_view text, NpyHeader& header);

[[noreturn]] SHARDTENSOR_EXPORT void fail_truncated(const std::string& part, int64_t needed,
                                                    int64_t present);

/// Returns the bytes that precede a row-major array in this machine's byte order.
SHARDTENSOR_EXPORT std::string encode_npy_header(DType dtype, const Shape& shape);

/// Converts stored elements in place to this machine's byte order, and makes each bool 0 or 1.
SHARDTENSOR_EXPORT void normalize_elements(std::span<std::byte> bytes, DType dtype,
                                           bool is_byte_swapped);

}  // namespace shardtensor::internal
