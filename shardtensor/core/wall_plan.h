#pragma once

// The ghost cells beyond walls are filled in two stages. First each gets a plain copy of its mirror
// image, as it would at a reflecting edge. Then the steps that this file plans change its sign and
// add the walls' values, one dimension after another.

#include <optional>
#include <span>
#include <vector>

#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/mesh/halo_options.h"

namespace shardtensor::internal {

/// A face is the tensor of values of one wall, with ghost cells of its own for the corners.
struct WallFace {
  static constexpr int kBroadcast = -1;

  /// Returns the cells of the padded face that serve these cells of the padded field.
  Box cells_for(const Box& ghosts) const;

  /// These say which wall the face belongs to.
  int dim;
  bool is_after;
  ShardTensor values;
  /// For each dimension of the values, this is that of the field, or `kBroadcast`.
  std::vector<int> field_dims = {};
  /// For each dimension of the values, this is how many of the field's leading ghost cells the face
  /// lacks.
  Shape shifts = {};
  /// These pad the values. If there are two, the padded face is twice the first result minus the
  /// second, which continues the values in a straight line beyond other walls.
  std::vector<HaloOptions> paddings = {};
};

/// A step sets some cells of a padded array to plus or minus themselves, plus the offset, plus the
/// terms.
struct WallStep {
  struct Term {
    friend bool operator==(const Term&, const Term&) = default;

    size_t face;
    double weight;
  };

  Box ghosts;
  bool negates;
  std::optional<Scalar> offset;
  std::vector<Term> terms;
};

// The `options` of these functions have passed `check_walls` for a field of the global `shape`.

/// Returns the faces of the walls that have tensors of values.
std::vector<WallFace> wall_faces(const Shape& shape, const HaloOptions& options);

/// Returns, in order, the steps for the array that pads the box `owned` of the field. They leave
/// alone the cells beyond constant and `Keep()` edges.
std::vector<WallStep> wall_steps(const Shape& shape, const HaloOptions& options,
                                 std::span<const WallFace> faces, const Box& owned);

}  // namespace shardtensor::internal
