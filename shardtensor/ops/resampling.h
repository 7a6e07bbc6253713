#pragma once

// These operators are collective, and have PyTorch's meanings. Ranks exchange only the cells where
// windows cross their cuts.

#include <vector>

#include "shardtensor/mesh/halo_options.h"
#include "shardtensor/ops/operand.h"

namespace shardtensor {

/// Each list has an entry for each pooled dimension, or one for all.
struct MaxPoolOptions {
  /// The default stride is the kernel.
  Shape stride = {};
  /// The padding is 0 by default, and at most half of a window. An entry is a number or
  /// `{before, after}`.
  PerDimension<int64_t> padding = {};
  Shape dilation = {};
  /// This says whether a last window that overhangs the padding counts.
  bool ceil_mode = false;
};

/// `x` is [batch, channels, space...], and may lack the batch. `kernel` has an extent for each of
/// the 1 to 3 dimensions of space. NaN wins, and the first of equal maxima gets the gradient.
ShardTensor max_pool(const ShardTensor& x, const Shape& kernel, const MaxPoolOptions& options = {});

struct AvgPoolOptions {
  Shape stride = {};
  PerDimension<int64_t> padding = {};
  bool ceil_mode = false;
  /// This says whether the padding's zeros count towards the divisor.
  bool count_include_pad = true;
};

ShardTensor avg_pool(const ShardTensor& x, const Shape& kernel, const AvgPoolOptions& options = {});

enum class Interpolation : uint8_t {
  kNearest,  ///< Result i is the cell at floor(i / scale).
  /// This is PyTorch's linear, bilinear or trilinear mode, by the number of dimensions.
  kLinear,
  kBicubic,
};

/// Either `size` or `scale_factor` has an entry for each dimension of space, or one for all.
struct InterpolateOptions {
  Shape size = {};
  std::vector<double> scale_factor = {};
  Interpolation mode = Interpolation::kNearest;
  /// This says whether the centres of the corner cells stay in place, rather than their outer
  /// corners. It cannot be used with `kNearest`.
  bool align_corners = false;
};

/// `x` is [batch, channels, 1 to 3 dimensions of space]. Cuts move in proportion.
ShardTensor interpolate(const ShardTensor& x, const InterpolateOptions& options);

}  // namespace shardtensor
