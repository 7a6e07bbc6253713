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

/// Says what `grid_sample` finds beyond the edges of its input.
enum class GridPadding : uint8_t { kZeros, kBorder, kReflection };

struct GridSampleOptions {
  /// The mode is `kLinear` or `kNearest`. Here the latter rounds to the nearest cell, with ties to
  /// the even one.
  Interpolation mode = Interpolation::kLinear;
  GridPadding padding = GridPadding::kZeros;
  /// This says whether -1 and 1 are the centres of the corner cells, rather than their outer
  /// corners.
  bool align_corners = false;
};

/// Samples `x`, which is [batch, channels, 2 or 3 dimensions of space], at the points of `grid`,
/// which is [batch, as many dimensions, coordinates]. Coordinates run from -1 to 1, and the first
/// is along the last dimension of `x`. NaN counts as -1. The result is [batch, channels, the grid's
/// dimensions].
///
/// A rank fetches each cell that its points need from other ranks once. The grid is read on the
/// host, so on a GPU the call waits for the stream.
ShardTensor grid_sample(const Operand& x, const Operand& grid,
                        const GridSampleOptions& options = {});

}  // namespace shardtensor
