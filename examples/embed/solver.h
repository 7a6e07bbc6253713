#pragma once

#include <mpi.h>

#include <array>
#include <cstddef>
#include <vector>

/// A plain MPI code, which knows nothing of shardtensor. It lets heat spread through a plate that
/// is periodic in x, held at 1 below its first row and at 0 above its last.
///
/// Its array is column-major, with a ring of ghost cells. It sets those on the two walls itself,
/// and relies on its caller for the rest.
class Solver {
 public:
  static constexpr std::array<int, 2> kSize = {50, 37};

  /// Divides the plate among the ranks of `comm`. Collective.
  explicit Solver(MPI_Comm comm);

  /// These say where this rank's cells begin in the plate, and how many there are along x and y.
  const std::array<int, 2>& start() const { return start_; }
  const std::array<int, 2>& count() const { return count_; }
  /// Returns the address of the array, which starts with a ghost cell and never moves.
  double* data() { return cells_.data(); }

  /// Takes one time step. The caller has to fill the ghost cells first.
  void step();
  /// Returns the sum over the whole plate. Collective.
  double total_heat();

 private:
  size_t index(int x, int y) const { return (y + 1) * size_t{count_[0] + 2U} + x + 1; }

  MPI_Comm comm_;
  std::array<int, 2> start_ = {};
  std::array<int, 2> count_ = {};
  std::vector<double> cells_;
  std::vector<double> next_;
};
