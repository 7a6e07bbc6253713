#pragma once

#include <memory>

#include "shardtensor/ops/indexing/row_routes.h"
#include "shardtensor/ops/resampling.h"

namespace shardtensor::internal {

/// Knows which cells of an image each point of a grid lies between, and how to get those that other
/// ranks hold. A point's *taps* are those cells with their weights.
///
/// The constructor and the two passes are collective, run inside an `OperatorCall`, and have no
/// derivatives. Their tensors may have any layout. Bit c of `derivatives` differentiates the
/// weights with respect to coordinate c of the grid.
class GridSampler {
 public:
  /// The arguments have been checked. `dtype` is float32 or float64, and the passes work in it.
  GridSampler(const ShardTensor& image, const ShardTensor& grid, const GridSampleOptions& options,
              DType dtype);

  const ShardSpec& image_spec() const { return specs_.image; }
  const ShardSpec& samples_spec() const { return specs_.samples; }
  bool is_nearest() const { return options_.mode == Interpolation::kNearest; }
  uint64_t hash() const;

  ShardTensor sample(const ShardTensor& image, unsigned derivatives) const;
  /// This is the adjoint. It is `Partial` along the axes that replicate the image but shard the
  /// grid.
  ShardTensor spread(const ShardTensor& samples, unsigned derivatives) const;

 private:
  struct Specs {
    ShardSpec image;
    ShardSpec grid;
    ShardSpec samples;
  };

  static Specs specs_for(const ShardTensor& image, const ShardTensor& grid);
  Tensor weights(unsigned derivatives) const;
  /// The kernels' table is a view of the shard if space is not cut. Otherwise it is a copy of the
  /// shard's cells, followed by the fetched ones.
  Tensor table_for(const Tensor& shard) const;
  Tensor shard_within(const Tensor& table) const;

  Specs specs_;
  GridSampleOptions options_;
  DType dtype_;
  /// These two are on the host. `cells_` is [points, taps], and has columns of the table.
  /// `fractions_` is [points, coordinates, 2]: how far a point is past its first cell, and the
  /// derivative of that.
  Tensor cells_;
  Tensor fractions_;
  std::shared_ptr<const RowRoutes> routes_;  // This is null if space is not cut.
  int64_t own_cells_ = 0;
  int64_t fetched_cells_ = 0;
};

}  // namespace shardtensor::internal
