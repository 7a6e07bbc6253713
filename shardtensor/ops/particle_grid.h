#pragma once

// These calls carry values between a regular grid and points. `positions` is [count, coordinates],
// with 1 to 3 coordinates. The grid has a dimension for each coordinate, and then any dimensions of
// components. Both may be cut in any way.
//
// The calls are collective, and on a GPU wait for the stream. They throw on every member of the
// mesh if a coordinate is not finite, or lies beyond the outermost elements of a dimension that is
// not periodic.

#include <vector>

#include "shardtensor/ops/operand.h"

namespace shardtensor {

/// Says where the elements of a grid are. Each list has an entry for each coordinate, or one for
/// all.
struct GridGeometry {
  /// This is the position of the first element, by default 0. For values at the centres of cells,
  /// it is half a spacing from the wall.
  std::vector<double> origin = {};
  /// This is the distance between elements, by default 1.
  std::vector<double> spacing = {};
  /// A periodic dimension of n elements repeats after n spacings, and accepts any coordinate.
  std::vector<bool> periodic = {};
};

/// Interpolates `grid` linearly to the points. The result is [count, components...], has the dtype
/// of the grid (float64 for integers), and is cut as the rows of `positions` are.
///
/// Ranks exchange one layer of the grid. Only a point that is further than that from its rank's
/// shard travels, to the rank that owns it.
ShardTensor interpolate_at(const Operand& grid, const Operand& positions,
                           const GridGeometry& geometry = {});

/// Returns a new grid in which each point's weight is shared among the elements around it, by the
/// cloud-in-cell rule. This is the adjoint of `interpolate_at`. `weights` is [count,
/// components...] and gives the dtype, or is one number for all, with the dtype of the positions.
ShardTensor deposit(const ShardSpec& grid, const Operand& positions, const Operand& weights,
                    const GridGeometry& geometry = {});

/// Returns, as int64, the world rank that has the element at or before each point. After `migrate`
/// has moved the points there, none travels in the two calls above.
ShardTensor owner_ranks(const ShardSpec& grid, const Operand& positions,
                        const GridGeometry& geometry = {});

}  // namespace shardtensor
