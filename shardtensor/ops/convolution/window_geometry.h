#pragma once

// This file describes the geometry of sliding windows. Its functions run inside an `OperatorCall`.

#include <absl/functional/function_ref.h>

#include <vector>

#include "shardtensor/core/spec_builder.h"
#include "shardtensor/planner/routes/runs.h"

namespace shardtensor::internal {

/// Describes the windows along one dimension.
struct WindowGeometry {
  int64_t span() const { return (taps - 1) * dilation + 1; }
  int64_t start_of(int64_t window) const { return window * stride - padding.before; }
  /// Returns the centre of a window. Uneven padding shifts it, so that a result of the input's size
  /// keeps the input's cuts.
  int64_t centre_of(int64_t window) const;
  Range positions_for(Range windows) const {
    return {start_of(windows.begin), start_of(windows.end - 1) + span()};
  }
  /// Returns the first window whose centre is not before `position`.
  int64_t first_from(int64_t position) const;
  /// Returns how many windows fit in dimension `dim` of `shape`. Throws if none does. With
  /// `rounds_up`, the last may overhang the padding, but not start in it.
  int64_t count(const Shape& shape, int dim, bool rounds_up = false) const;

  int64_t taps;
  int64_t stride;
  int64_t dilation;
  Sides<int64_t> padding;
};

/// Returns `given` as one value per dimension, and throws unless each is from `least` to 2^30.
/// `given` has one entry per dimension, or one for all, or none to mean `least`.
Shape per_dimension(const char* what, const Shape& given, int dims, int64_t least);

/// Checks the options, and returns one geometry per entry of `taps`.
std::vector<WindowGeometry> checked_geometries(const Shape& taps, const Shape& stride,
                                               const PerDimension<int64_t>& padding,
                                               const Shape& dilation);

/// Gives `dim` a new extent, with each cut within it moved to `fn` of where it was.
void move_cuts(SpecBuilder& builder, int dim, int64_t extent,
               absl::FunctionRef<int64_t(int64_t)> fn);

}  // namespace shardtensor::internal
