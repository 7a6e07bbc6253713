#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardtensor/base/shape.h"

namespace shardtensor::internal {

/// A position in a mesh: one index per axis.
using Coordinate = Shape;

/// An immutable grid of distinct world ranks. Copies are cheap.
class MeshTopology {
 public:
  /// `ranks` fills the grid in row-major order; if it is empty, the ranks are 0, 1, 2 and so on.
  /// The caller has checked both arguments.
  explicit MeshTopology(const Shape& shape, std::vector<int> ranks = {});

  const Shape& shape() const { return data_->shape; }
  int axes() const { return shape().size(); }
  int size() const { return static_cast<int>(shape().numel()); }
  uint64_t hash() const { return data_->hash; }

  /// Returns a coordinate's *index*, which counts positions in row-major order.
  int index_at(const Coordinate& coordinate) const {
    return static_cast<int>(dot(coordinate, data_->strides));
  }
  int rank_at(int index) const { return data_->ranks.empty() ? index : data_->ranks[index]; }
  int rank_at(const Coordinate& coordinate) const { return rank_at(index_at(coordinate)); }
  Coordinate coordinate_at(int index) const;
  /// Returns nothing if `rank` is not in the grid.
  std::optional<Coordinate> coordinate_of(int rank) const;
  std::vector<int> ranks() const;

  /// Returns the grid that `axes` span, in that order, through `coordinate`.
  MeshTopology section(const std::vector<int>& axes, Coordinate coordinate) const;

  friend bool operator==(const MeshTopology& a, const MeshTopology& b) {
    return a.data_ == b.data_ ||
           (a.hash() == b.hash() && a.shape() == b.shape() && a.data_->ranks == b.data_->ranks);
  }

 private:
  struct Data {
    Shape shape;
    Shape strides;
    std::vector<int> ranks;            // This is empty if each rank equals its index.
    std::vector<int> indices_by_rank;  // The indices, in ascending order of their ranks.
    uint64_t hash;
  };

  std::shared_ptr<const Data> data_;
};

/// Returns a text such as "2x3".
std::string grid_text(const Shape& shape);

}  // namespace shardtensor::internal
