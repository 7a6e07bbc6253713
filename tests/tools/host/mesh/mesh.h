#pragma once

#include <vector>

/// This type belongs to the embedding program, and lies in a folder whose name shardtensor uses
/// too.
struct Mesh {
  static constexpr int kCellsPerRank = 4;

  /// The cells are numbered from 1 over all ranks, and there is a ghost cell at each end.
  explicit Mesh(int rank) : cells(kCellsPerRank + 2) {
    for (int cell = 1; cell <= kCellsPerRank; ++cell) cells[cell] = rank * kCellsPerRank + cell;
  }

  std::vector<double> cells;
};
