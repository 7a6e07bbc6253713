#pragma once

#include <cmath>
#include <cstdint>

#include "shardtensor/base/host_device.h"
#include "shardtensor/kernels/portable/compact_args.h"

namespace shardtensor::internal {

/// A grid transfer interpolates from a rank's window of a grid to points, or deposits from the
/// points. The grid's elements are its *nodes*, and cell i lies between the nodes i and i + 1. The
/// window is the rank's shard, with a layer of nodes on both sides along each dimension that is
/// cut.
struct GridTransfer {
  static constexpr int kMostDims = 3;

  enum class Pass : uint8_t {
    /// One work item per point sets its `kValues`, and then does as `kFindCells` does.
    kInterpolate,
    /// One work item per point stores the number of its cell in `kCells`, or -1 if that is not in
    /// the window.
    kFindCells,
    /// One work item per node adds the points of the cells around it. The points of cell i start at
    /// `kCells[i]` in `kOrder`.
    kDeposit,
  };
  enum Array : uint8_t { kPositions, kCells, kOrder };

  /// A line describes one dimension of space.
  struct Line {
    /// Finds the cell of a coordinate, and how far through that it is. Returns false if the
    /// coordinate is not on the grid.
    SHARDTENSOR_FN bool locate(double coordinate, int64_t& cell, double& fraction) const {
      double place = (coordinate - origin) * inverse_spacing;
      const auto count = static_cast<double>(extent);
      if (!is_periodic) {
        if (!(place >= -slack && place <= count - 1 + slack)) return false;
        place = place < 0 ? 0 : place > count - 1 ? count - 1 : place;
      } else if (!(place >= 0 && place < count)) {
        if (!(std::abs(place) < HUGE_VAL)) return false;
        if (std::abs(place) >= count) place = std::fmod(place, count);
        if (place < 0) place += count;
      }
      const int64_t last = wraps() ? extent - 1 : extent - 2;
      cell = static_cast<int64_t>(place);
      cell = cell < last ? cell : last;
      fraction = place - static_cast<double>(cell);
      return true;
    }
    /// Returns whether the first node follows the last.
    constexpr bool wraps() const { return is_periodic || extent == 1; }
    constexpr int64_t window_length() const { return length + 2 * margin; }

    double origin;
    double inverse_spacing;
    /// A coordinate may be this many spacings beyond an end, since it may have been rounded.
    double slack;
    int64_t extent;
    /// The shard has `length` nodes, from the node `first` on.
    int64_t first;
    int64_t length;
    /// This is 1 if the window has layers along this dimension, and otherwise 0.
    int64_t margin;
    bool is_periodic;
    /// If this is set, the weights are replaced by their derivatives along this dimension.
    bool is_differentiated;
  };

  /// A block says where some values are. The strides are in elements.
  struct Block {
    void* origin;
    int64_t strides[kMostDims];
    int64_t component_stride;
  };

  /// Returns the index in `nodes` of the layer before or after the shard along `dim`.
  static constexpr int layer_block(int dim, bool is_after) { return 1 + 2 * dim + int{is_after}; }

  constexpr int64_t window_size() const {
    int64_t size = 1;
    for (int dim = 0; dim < dims; ++dim) size *= lines[dim].window_length();
    return size;
  }

  Pass pass;
  /// The positions are compact, and float32 or float64.
  DType position_dtype;
  int dims;
  Line lines[kMostDims];
  int64_t components;
  /// The points' values have one dimension of points in place of space.
  Block values;
  /// These are the shard and then the layers. All are indexed from the start of the shard, so a
  /// layer has the stride 0 across itself. A node that is in several layers is kept in the first.
  Block nodes[1 + 2 * kMostDims];
};

}  // namespace shardtensor::internal
