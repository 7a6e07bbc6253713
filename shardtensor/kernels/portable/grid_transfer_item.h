#pragma once

#include <type_traits>

#include "shardtensor/kernels/portable/grid_transfer.h"

// Unrolled loops keep small arrays of vectors in registers.
#ifdef __CUDACC__
#define SHARDTENSOR_UNROLL_ON_CPU
#else
#define SHARDTENSOR_UNROLL_ON_CPU _Pragma("GCC unroll 8")
#endif

namespace shardtensor::internal {

/// This struct has a point's weights in its cell. The corners form *rows* of two along the last
/// dimension, in row-major order. A corner's weight is that of its row times that of its end.
template <typename Number, int kDims>
struct CellWeights {
  static constexpr int kRows = 1 << (kDims - 1);

  /// Returns 1 if a row is at the upper end of the cell along `dim`, and otherwise 0.
  static constexpr int side_of(int row, int dim) { return 2 * row >> (kDims - 1 - dim) & 1; }

  /// The point is at these `fractions` of the cell.
  SHARDTENSOR_FN SHARDTENSOR_INLINE CellWeights(const GridTransfer::Line* lines,
                                                const Number* fractions) {
    SHARDTENSOR_UNROLL_ON_CPU
    for (int dim = 0; dim < kDims; ++dim) {
      ends[0] = 1 - fractions[dim];
      ends[1] = fractions[dim];
      if (lines[dim].is_differentiated) {
        ends[1] = Number() + lines[dim].inverse_spacing;
        ends[0] = -ends[1];
      }
      SHARDTENSOR_UNROLL_ON_CPU
      for (int row = 0; row < kRows; ++row) {
        if (dim == 0) rows[row] = Number() + 1;
        if (dim + 1 < kDims) rows[row] *= ends[side_of(row, dim)];
      }
    }
  }

  Number rows[kRows];
  Number ends[2];
};

/// This class finds a point's cell in the window, and the elements at its corners.
template <typename T, int kDims>
class WindowCell {
 public:
  using Weights = CellWeights<double, kDims>;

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
      if (!line.locate(coordinate, cell, fractions_[dim])) return false;
      cell -= line.first;
      if (cell >= line.length && line.is_periodic) cell -= line.extent;
      if (cell < -line.margin || cell >= line.length || line.length == 0) return false;
      ends_[dim][0] = cell;
      ends_[dim][1] = cell + 1 == line.length + line.margin ? 0 : cell + 1;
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

  SHARDTENSOR_FN Weights weights() const { return {args_.operation.lines, fractions_}; }

  /// Returns the node at `index`, which counts from the start of the shard.
  SHARDTENSOR_FN Node node_at(const int64_t* index) const {
    int which = 0;
    for (int dim = kDims - 1; dim >= 0; --dim) {
      if (index[dim] < 0 || index[dim] >= args_.operation.lines[dim].length)
        which = GridTransfer::layer_block(dim, index[dim] >= 0);
    }
    const GridTransfer::Block& block = args_.operation.nodes[which];
    int64_t offset = 0;
    for (int dim = 0; dim < kDims; ++dim) offset += index[dim] * block.strides[dim];
    return {static_cast<T*>(block.origin) + offset, block.component_stride};
  }

  SHARDTENSOR_FN Node corner(int row, int end) const {
    int64_t index[kDims];
    for (int dim = 0; dim < kDims; ++dim)
      index[dim] = ends_[dim][dim + 1 < kDims ? Weights::side_of(row, dim) : end];
    return node_at(index);
  }

  SHARDTENSOR_FN T& value_of(int64_t point, int64_t component) const {
    const GridTransfer::Block& values = args_.operation.values;
    return static_cast<T*>(
        values.origin)[point * values.strides[0] + component * values.component_stride];
  }

  /// Sets the values of a point. If that is not in the window, they are 0 and this returns false.
  SHARDTENSOR_FN bool interpolate(int64_t point) {
    const int64_t components = args_.operation.components;
    if (!find(point)) {
      for (int64_t component = 0; component < components; ++component)
        value_of(point, component) = 0;
      return false;
    }
    const Weights shares = weights();
    for (int64_t component = 0; component < components; ++component) {
      T total = 0;
      for (int end = 0; end < 2; ++end) {
        T sum = 0;
        for (int row = 0; row < Weights::kRows; ++row) {
          const Node node = corner(row, end);
          sum += static_cast<T>(shares.rows[row]) * node.first[component * node.stride];
        }
        total += static_cast<T>(shares.ends[end]) * sum;
      }
      value_of(point, component) = total;
    }
    return true;
  }

  /// Adds the values of a point to `node`, which is at a corner of its cell.
  SHARDTENSOR_FN void add_to(const Node& node, double row_weight, double end_weight,
                             int64_t point) const {
    for (int64_t component = 0; component < args_.operation.components; ++component)
      node.first[component * node.stride] +=
          static_cast<T>(row_weight) * (static_cast<T>(end_weight) * value_of(point, component));
  }

 private:
  const CompactArgs<GridTransfer>& args_;
  int64_t ends_[kDims][2] = {};
  double fractions_[kDims] = {};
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
  const GridTransfer::Line* lines = args.operation.lines;
  int64_t index[kDims];
  for (int dim = kDims - 1; dim >= 0; position /= lines[dim--].window_length())
    index[dim] = position % lines[dim].window_length() - lines[dim].margin;
  WindowCell<T, kDims> cell(args);
  const auto node = cell.node_at(index);
  const int64_t* starts = args.array<int64_t>(GridTransfer::kCells);
  for (int corner = 0; corner < 1 << kDims; ++corner) {
    // With layers, this wraps to the last cell of the window, which never has a point.
    int64_t number = 0;
    for (int dim = 0; dim < kDims; ++dim) {
      const int64_t place = index[dim] + lines[dim].margin - (corner >> (kDims - 1 - dim) & 1);
      number = number * lines[dim].window_length() +
               (place < 0 ? lines[dim].window_length() - 1 : place);
    }
    for (int64_t at = starts[number]; at < starts[number + 1]; ++at) {
      const int64_t point = args.array<int64_t>(GridTransfer::kOrder)[at];
      cell.find(point);
      const CellWeights<double, kDims> weights = cell.weights();
      cell.add_to(node, weights.rows[corner / 2], weights.ends[corner % 2], point);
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
