#pragma once

#include <type_traits>

#include "shardtensor/kernels/portable/grid_transfer.h"

namespace shardtensor::internal {

/// This struct has the weights of a point at the corners of its cell. Corners are numbered in
/// row-major order.
template <typename T, int kDims>
struct CornerWeights {
  static constexpr int kCount = 1 << kDims;

  /// Returns 1 if a corner is at the upper end of its cell along `dim`, and otherwise 0.
  static constexpr int side_of(int corner, int dim) { return corner >> (kDims - 1 - dim) & 1; }

  /// Along each dimension, the upper end has the weight `upper`, and both ends add up to `total`.
  SHARDTENSOR_FN SHARDTENSOR_INLINE CornerWeights(const T* upper, const T* total) {
    for (int corner = 0; corner < kCount; ++corner) {
      T product = 1;
      for (int dim = 0; dim < kDims; ++dim)
        product *= side_of(corner, dim) != 0 ? upper[dim] : total[dim] - upper[dim];
      at[corner] = product;
    }
  }

  T at[kCount];
};

/// This class finds a point's cell in the window, and the elements at its corners.
template <typename T, int kDims>
class WindowCell {
 public:
  using Weights = CornerWeights<T, kDims>;

  /// A node's components are `stride` apart.
  struct Node {
    T* first;
    int64_t stride;
  };

  SHARDTENSOR_FN explicit WindowCell(const CompactArgs<GridTransfer>& args) : args_(args) {}

  /// Moves to the cell of a point. Returns false if that is not in the window.
  SHARDTENSOR_FN bool find(int64_t point) {
    for (int dim = 0; dim < kDims; ++dim) {
      const GridTransfer::Line& line = args_.operation.lines[dim];
      const int64_t at = point * kDims + dim;
      const double coordinate = args_.operation.position_dtype == DType::kFloat32
                                    ? args_.template array<float>(GridTransfer::kPositions)[at]
                                    : args_.template array<double>(GridTransfer::kPositions)[at];
      int64_t cell = 0;
      double fraction = 0;
      if (!line.locate(coordinate, cell, fraction)) return false;
      cell -= line.first;
      if (cell >= line.length && line.is_periodic) cell -= line.extent;
      if (cell < -line.margin || cell >= line.length || line.length == 0) return false;
      ends_[dim][0] = cell;
      ends_[dim][1] = cell + 1 == line.length + line.margin ? 0 : cell + 1;
      upper_[dim] = static_cast<T>(line.is_differentiated ? line.inverse_spacing : fraction);
      total_[dim] = line.is_differentiated ? 0 : 1;
    }
    return true;
  }

  /// Returns the cell's row-major position in the window.
  SHARDTENSOR_FN int64_t number() const {
    int64_t position = 0;
    for (int dim = 0; dim < kDims; ++dim) {
      const GridTransfer::Line& line = args_.operation.lines[dim];
      position = position * line.window_length() + ends_[dim][0] + line.margin;
    }
    return position;
  }

  SHARDTENSOR_FN Weights weights() const { return {upper_, total_}; }

  /// Returns the node at `index`, which counts from the start of the shard.
  SHARDTENSOR_FN Node node_at(const int64_t* index) const {
    const GridTransfer& grid = args_.operation;
    int layer = -1;
    for (int dim = kDims - 1; dim >= 0; --dim) {
      if (index[dim] < 0 || index[dim] >= grid.lines[dim].length) layer = dim;
    }
    const GridTransfer::Strides& strides = grid.node_strides[1 + layer];
    int64_t offset = 0;
    for (int dim = 0; dim < kDims; ++dim) {
      const int64_t place = layer < 0      ? index[dim]
                            : layer == dim ? int64_t{index[dim] >= 0}
                                           : index[dim] + grid.lines[dim].margin;
      offset += place * strides.space[dim];
    }
    return {args_.template array<T>(GridTransfer::kLayers + layer) + offset, strides.component};
  }

  SHARDTENSOR_FN Node corner(int which) const {
    int64_t index[kDims];
    for (int dim = 0; dim < kDims; ++dim) index[dim] = ends_[dim][Weights::side_of(which, dim)];
    return node_at(index);
  }

  SHARDTENSOR_FN T& value_of(int64_t point, int64_t component) const {
    const GridTransfer::Strides& strides = args_.operation.value_strides;
    return args_.template array<T>(
        GridTransfer::kValues)[point * strides.space[0] + component * strides.component];
  }

  /// Sets the values of a point. If that is not in the window, they are 0 and this returns false.
  SHARDTENSOR_FN bool interpolate(int64_t point) {
    const int64_t components = args_.operation.components;
    for (int64_t component = 0; component < components; ++component) value_of(point, component) = 0;
    if (!find(point)) return false;
    const Weights shares = weights();
    for (int which = 0; which < Weights::kCount && components > 0; ++which) {
      const Node node = corner(which);
      for (int64_t component = 0; component < components; ++component)
        value_of(point, component) += shares.at[which] * node.first[component * node.stride];
    }
    return true;
  }

  /// Adds `share` times the values of a point to a node.
  SHARDTENSOR_FN void add_to(const Node& node, T share, int64_t point) const {
    for (int64_t component = 0; component < args_.operation.components; ++component)
      node.first[component * node.stride] += share * value_of(point, component);
  }

 private:
  const CompactArgs<GridTransfer>& args_;
  int64_t ends_[kDims][2] = {};
  T upper_[kDims] = {};
  T total_[kDims] = {};
};

/// Calls `fn(zero, dims)` with a zero of the element type, and the number of dimensions as a
/// `std::integral_constant`.
template <typename Fn>
SHARDTENSOR_FN void dispatch_grid_transfer(const CompactArgs<GridTransfer>& args, const Fn& fn) {
  const auto with_dims = [&](auto zero) {
    if (args.operation.dims == 1) fn(zero, std::integral_constant<int, 1>());
    if (args.operation.dims == 2) fn(zero, std::integral_constant<int, 2>());
    if (args.operation.dims == 3) fn(zero, std::integral_constant<int, 3>());
  };
  if (args.dtype == DType::kFloat32) with_dims(float());
  if (args.dtype == DType::kFloat64) with_dims(double());
}

/// Adds to the node at a row-major position of the window.
template <typename T, int kDims>
SHARDTENSOR_FN void deposit_at_node(const CompactArgs<GridTransfer>& args, int64_t position) {
  using Weights = CornerWeights<T, kDims>;
  const GridTransfer::Line* lines = args.operation.lines;
  int64_t index[kDims];
  for (int dim = kDims - 1; dim >= 0; position /= lines[dim--].window_length())
    index[dim] = position % lines[dim].window_length() - lines[dim].margin;
  WindowCell<T, kDims> cell(args);
  const auto node = cell.node_at(index);
  const int64_t* starts = args.array<int64_t>(GridTransfer::kCells);
  for (int corner = 0; corner < Weights::kCount; ++corner) {
    // With layers, this wraps to the last cell of the window, which never has a point.
    int64_t number = 0;
    for (int dim = 0; dim < kDims; ++dim) {
      const int64_t place = index[dim] + lines[dim].margin - Weights::side_of(corner, dim);
      number = number * lines[dim].window_length() +
               (place < 0 ? lines[dim].window_length() - 1 : place);
    }
    for (int64_t at = starts[number]; at < starts[number + 1]; ++at) {
      const int64_t point = args.array<int64_t>(GridTransfer::kOrder)[at];
      cell.find(point);
      cell.add_to(node, cell.weights().at[corner], point);
    }
  }
}

SHARDTENSOR_FN inline void grid_transfer_item(const CompactArgs<GridTransfer>& args, int64_t item) {
  dispatch_grid_transfer(args, [&](auto zero, auto dims) {
    using T = decltype(zero);
    constexpr int kDims = decltype(dims)::value;
    const GridTransfer::Pass pass = args.operation.pass;
    if (pass == GridTransfer::Pass::kDeposit) {
      if (args.operation.components > 0) deposit_at_node<T, kDims>(args, item);
      return;
    }
    WindowCell<T, kDims> cell(args);
    const bool is_found =
        pass == GridTransfer::Pass::kInterpolate ? cell.interpolate(item) : cell.find(item);
    args.array<int64_t>(GridTransfer::kCells)[item] = is_found ? cell.number() : -1;
  });
}

}  // namespace shardtensor::internal
