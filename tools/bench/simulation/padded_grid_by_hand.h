#pragma once

#include <shardtensor/shardtensor.h>

#include <array>
#include <cstdint>
#include <span>

namespace shardtensor::tools {

/// This is one rank's slab of a periodic float64 cube, as a hand-written code keeps it: components
/// first, and one layer of ghost cells. It is on huge pages, like our tensors.
class PaddedGrid {
 public:
  /// The number of ranks has to divide `side`.
  PaddedGrid(const World& world, int64_t side, int components);
  /// Makes a grid with the values of `field`, whose planes are cut evenly.
  PaddedGrid(const ShardTensor& field, int components);

  /// Returns the address of the first owned cell of a row. The ghost cells have the indices -1 and
  /// `side`, or `planes`.
  double* row(int component, int64_t z, int64_t y) const {
    return data_ + component * component_step + (z + 1) * plane_step + (y + 1) * row_step + 1;
  }

  /// Fills the ghost cells of each component. If `directions` are given, a component gets only
  /// those that a cell reads at minus its direction.
  void fill_ghosts(std::span<const std::array<int, 3>> directions = {}) const;

  /// Returns whether the owned cells are those of `field`, to within rounding.
  bool matches(const ShardTensor& field) const;

  int64_t side;
  int64_t planes;
  int64_t row_step;
  int64_t plane_step;
  int64_t component_step;

 private:
  Tensor owned() const;

  int components_;
  int below_;
  int above_;
  Tensor cells_;
  double* data_;
};

}  // namespace shardtensor::tools
