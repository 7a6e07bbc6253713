#pragma once

#include "shardtensor/kernels/grid_transfer.h"
#include "shardtensor/ops/points/grid_locator.h"

namespace shardtensor::internal {

/// Interpolates and deposits across ranks. Each rank serves the points within a layer of its shard,
/// and sends the others, its *strays*, to the owners of their cells.
///
/// The calls are collective, run inside an `OperatorCall`, and have no derivatives. Their tensors
/// may have any layout. Bit d of `derivatives` differentiates the weights along dimension d.
class GridExchange {
 public:
  /// The values of the grid and of the points are converted to `dtype`, float32 or float64.
  GridExchange(GridLocator locator, const ShardTensor& positions, DType dtype);

  const GridLocator& locator() const { return locator_; }
  /// Returns the spec that the points' values have during a transfer.
  const ShardSpec& values_spec() const { return values_; }

  ShardTensor interpolate(const ShardTensor& grid, const ShardTensor& positions,
                          unsigned derivatives) const;
  /// The result is `Partial` along the axes that replicate the grid but shard the points.
  ShardTensor deposit(const ShardTensor& weights, const ShardTensor& positions,
                      unsigned derivatives) const;

 private:
  GridWindow window_around(const Tensor& shard) const;
  void exchange_layers(const GridWindow& window, bool is_adjoint) const;
  void transfer(const GridTransfer& description, const GridWindow& window,
                const ShardTensor& positions, const Tensor& values) const;

  GridLocator locator_;
  ShardSpec positions_;
  ShardSpec values_;
  DType dtype_;
};

}  // namespace shardtensor::internal
