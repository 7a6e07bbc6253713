#pragma once

// Walls are edges that hold the field, or its slope, to given values at one end of a dimension.
// They serve halos and `pad`. Each ghost cell is computed from its mirror image in the wall, which
// is accurate to second order. The tensor's own cells are never changed.
//
// The values are a number or a tensor. A tensor is on the field's mesh under any placements, and
// broadcasts to the wall: to the field's global shape without that dimension, or with the extent 1
// there. A wall shares its tensor and reads it at every exchange, so `assign` to the tensor to make
// the wall change with time.

#include <memory>

#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/mesh/halo_options.h"

namespace shardtensor {

struct WallOptions {
  Centering centering = Centering::kCell;
  /// The distance between cells along the wall's dimension. Only `Neumann` uses it, and needs it
  /// unless the slope is the number 0.
  double spacing = 0;
};

/// Holds the field to `value` on the wall: a ghost cell is `2 * value` minus its mirror image.
inline Edge Dirichlet(Scalar value = 0, const WallOptions& options = {}) {
  return {Edge::Kind::kDirichlet, value, options.centering};
}
inline Edge Dirichlet(const ShardTensor& values, const WallOptions& options = {}) {
  return {Edge::Kind::kDirichlet, 0, options.centering, 0,
          std::make_shared<const ShardTensor>(values)};
}

/// Holds the derivative along the *outward* normal to `slope`: a ghost cell is its mirror image
/// plus `slope` times the distance between the two. So the slope is du/dx at the end of a
/// dimension, and -du/dx at its start.
inline Edge Neumann(Scalar slope = 0, const WallOptions& options = {}) {
  return {Edge::Kind::kNeumann, slope, options.centering, options.spacing};
}
inline Edge Neumann(const ShardTensor& slopes, const WallOptions& options = {}) {
  return {Edge::Kind::kNeumann, 0, options.centering, options.spacing,
          std::make_shared<const ShardTensor>(slopes)};
}

/// Mirrors the cells and changes their sign, as `Dirichlet(0)` does: `-b -a | a b c | -c -b` for
/// cells, and `-c -b | a b c | -b -a` for nodes.
inline Edge OddReflect(const WallOptions& options = {}) { return Dirichlet(0, options); }

}  // namespace shardtensor
