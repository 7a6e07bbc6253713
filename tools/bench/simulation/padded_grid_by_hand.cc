#include "tools/bench/simulation/padded_grid_by_hand.h"

#include <mpi.h>

#include <algorithm>
#include <cmath>
#include <vector>

namespace shardtensor::tools {

PaddedGrid::PaddedGrid(const World& world, int64_t its_side, int components)
    : side(its_side),
      planes(side / world.size()),
      row_step(side + 2),
      plane_step(row_step * row_step),
      component_step((planes + 2) * plane_step),
      components_(components),
      below_((world.rank() + world.size() - 1) % world.size()),
      above_((world.rank() + 1) % world.size()),
      cells_(Tensor::zeros({components, planes + 2, row_step, row_step}, DType::kFloat64)),
      data_(cells_.data<double>()) {}

PaddedGrid::PaddedGrid(const ShardTensor& field, int components)
    : PaddedGrid(field.mesh().world(), field.shape()[field.ndim() - 1], components) {
  (components == 1 ? owned().select(0, 0) : owned()).copy_from(field.local());
}

Tensor PaddedGrid::owned() const {
  return cells_.slice({{0, 1, 1, 1}, {components_, planes, side, side}});
}

void PaddedGrid::fill_ghosts(std::span<const std::array<int, 3>> directions) const {
  std::vector<MPI_Request> requests;
  const auto count = static_cast<int>(plane_step);
  for (int c = 0; c < components_; ++c) {
    const auto reads_before = [&](int dim) { return directions.empty() || directions[c][dim] > 0; };
    const auto reads_after = [&](int dim) { return directions.empty() || directions[c][dim] < 0; };
    for (int64_t z = 0; z < planes; ++z) {
      for (int64_t y = 0; y < side && (reads_before(2) || reads_after(2)); ++y) {
        double* const cells = row(c, z, y);
        if (reads_before(2)) cells[-1] = cells[side - 1];
        if (reads_after(2)) cells[side] = cells[0];
      }
      if (reads_before(1)) std::copy_n(row(c, z, side - 1) - 1, row_step, row(c, z, -1) - 1);
      if (reads_after(1)) std::copy_n(row(c, z, 0) - 1, row_step, row(c, z, side) - 1);
    }
    const auto shift = [&](int64_t from, int64_t to, int target, int source, int tag) {
      MPI_Irecv(row(c, to, -1) - 1, count, MPI_DOUBLE, source, tag, MPI_COMM_WORLD,
                &requests.emplace_back());
      MPI_Isend(row(c, from, -1) - 1, count, MPI_DOUBLE, target, tag, MPI_COMM_WORLD,
                &requests.emplace_back());
    };
    if (reads_before(0)) shift(planes - 1, -1, above_, below_, 2 * c);
    if (reads_after(0)) shift(0, planes, below_, above_, 2 * c + 1);
  }
  MPI_Waitall(static_cast<int>(requests.size()), requests.data(), MPI_STATUSES_IGNORE);
}

bool PaddedGrid::matches(const ShardTensor& field) const {
  return std::ranges::equal(
      owned().to_vector<double>(), field.local().to_vector<double>(),
      [](double a, double b) { return std::abs(a - b) < 1e-10 * (1 + std::abs(b)); });
}

}  // namespace shardtensor::tools
