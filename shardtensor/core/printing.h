#pragma once

#include <cstdint>
#include <string>

#include "shardtensor/core/shard_tensor.h"

namespace shardtensor {

/// These options have the meanings and the defaults of NumPy's.
struct PrintOptions {
  /// A floating-point value gets at most this many digits after the point.
  int precision = 8;
  /// A tensor with more elements than this has the middle of its long dimensions left out.
  int64_t threshold = 1000;
  /// This many indices are then shown at each end of a dimension.
  int64_t edge_items = 3;
  /// Lines are wrapped at this many characters.
  int line_width = 75;
  /// If this is true, small values do not cause scientific notation, and may be shown as 0.
  bool suppress_small = false;
};

/// Formats the values as `numpy.array2string` does, as in "[0.  0.5 1. ]". bfloat16 is shown as
/// float32. Only the elements that are shown are copied from a GPU.
std::string array2string(const Tensor& tensor, const PrintOptions& options = {});

/// Formats the global values, and returns the same text on every member of the mesh. Only the
/// elements that are shown are sent. A rank outside the mesh gets `to_string(tensor)`.
///
/// Collective: every member calls this with the same options, even if only one prints the result.
std::string array2string(const ShardTensor& tensor, const PrintOptions& options = {});

}  // namespace shardtensor
