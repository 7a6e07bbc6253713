#pragma once

#include <string>
#include <vector>

#include "shardtensor/kernels/portable/grid_transfer.h"
#include "shardtensor/ops/particle_grid.h"

namespace shardtensor::internal {

/// Knows where the nodes of a sharded grid are in space, and finds the ranks that own the cells of
/// points. It runs inside an `OperatorCall`.
class GridLocator {
 public:
  struct Owners {
    /// For each point that was asked about, this is its owner's place among the ranks along
    /// `axes()`, in row-major order.
    std::vector<int64_t> peers;
    /// This says whether any member asked about a point.
    bool are_any_asked = false;
  };

  /// Throws unless the arguments fit together. `grid` is not `Partial`.
  GridLocator(ShardSpec grid, const ShardTensor& positions, const GridGeometry& geometry);

  const ShardSpec& grid() const { return grid_; }
  int dims() const { return transfer_.dims; }
  /// Returns the axes of more than one rank that shard a dimension of space.
  const std::vector<int>& axes() const { return axes_; }
  /// Describes this rank's window. Bit d of `derivatives` differentiates along dimension d.
  GridTransfer transfer(GridTransfer::Pass pass, unsigned derivatives) const;
  uint64_t hash() const;

  /// Finds the owners of some `rows` of this rank's part of `positions`, which has whole points.
  /// Collective over the mesh's members, all of which throw if such a point is not on the grid.
  Owners owners_of(const ShardTensor& positions, const std::vector<int64_t>& rows) const;

 private:
  std::string describe_outside(int64_t row, int dim, double coordinate) const;

  ShardSpec grid_;
  std::vector<int> axes_;
  GridTransfer transfer_ = {};
  /// For each dimension, these have the end of each piece, and what it adds to an owner's place.
  std::vector<std::vector<int64_t>> ends_;
  std::vector<std::vector<int64_t>> peer_terms_;
};

}  // namespace shardtensor::internal
