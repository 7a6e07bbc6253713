#include "tools/bench/simulation/particles_by_hand.h"

#include <mpi.h>

#include <algorithm>
#include <numeric>
#include <utility>

namespace shardtensor::tools {
namespace {

// The grid starts at the plane `first`, and has a plane after the last that has particles. Each
// particle's position and value are `kPositionStride` and `kValueStride` after those before.
template <bool kDeposits, int kPositionStride = 3, int kValueStride = 1, typename Value>
void cloud_in_cell(double* __restrict grid, int64_t side, int64_t first,
                   const double* __restrict positions, Value* __restrict values, int64_t count) {
  const auto scale = static_cast<double>(side);
  for (int64_t p = 0; p < count; ++p) {
    const double x = positions[kPositionStride * p] * scale;
    const double y = positions[kPositionStride * p + 1] * scale;
    const double z = positions[kPositionStride * p + 2] * scale;
    const auto i = static_cast<int64_t>(x);
    const auto j = static_cast<int64_t>(y);
    const auto k = static_cast<int64_t>(z);
    const double a = x - static_cast<double>(i);
    const double b = y - static_cast<double>(j);
    const double c = z - static_cast<double>(k);
    const int64_t next_k = k + 1 == side ? 0 : k + 1;
    double* near = grid + ((i - first) * side + j) * side;
    double* far = grid + ((i - first) * side + (j + 1 == side ? 0 : j + 1)) * side;
    double* const rows[] = {near, far, near + side * side, far + side * side};
    const double shares[] = {(1 - a) * (1 - b), (1 - a) * b, a * (1 - b), a * b};
    if constexpr (kDeposits) {
      const double upper = values[kValueStride * p] * c;
      const double lower = values[kValueStride * p] - upper;
      for (int row = 0; row < 4; ++row) {
        rows[row][k] += shares[row] * lower;
        rows[row][next_k] += shares[row] * upper;
      }
    } else {
      double lower = 0;
      double upper = 0;
      for (int row = 0; row < 4; ++row) {
        lower += shares[row] * rows[row][k];
        upper += shares[row] * rows[row][next_k];
      }
      values[kValueStride * p] = lower + c * (upper - lower);
    }
  }
}

Tensor doubles(const Shape& shape) { return Tensor::zeros(shape, DType::kFloat64); }

}  // namespace

ParticlesByHand::ParticlesByHand(const World& world, int64_t side, Method method, Tensor positions)
    : rank_(world.rank()),
      ranks_(world.size()),
      side_(side),
      planes_(side / ranks_),
      method_(method),
      positions_(std::move(positions)),
      values_(doubles({positions_.shape()[0]})),
      padded_(doubles({planes_ + 2, side, side})),
      whole_(doubles({method == Method::kWholeGrid ? side + 1 : 0, side, side})),
      outgoing_(doubles({method == Method::kRoute ? values_.numel() : 0, 4})),
      incoming_(doubles({2 * outgoing_.shape()[0], 4})),
      answers_(doubles({incoming_.shape()[0]})),
      places_(outgoing_.shape()[0]),
      sent_(ranks_),
      sent_starts_(ranks_),
      received_(ranks_),
      received_starts_(ranks_) {}

Tensor ParticlesByHand::slab() const { return padded_.slice(0, 0, planes_); }

// Sends each particle to its owner, as four numbers. Returns how many arrive here.
int64_t ParticlesByHand::route(const double* weights) {
  const double* positions = positions_.data<double>();
  double* outgoing = outgoing_.data<double>();
  const int64_t count = values_.numel();
  std::ranges::fill(sent_, 0);
  for (int64_t p = 0; p < count; ++p)
    ++sent_[places_[p] = static_cast<int>(positions[3 * p] * ranks_)];
  MPI_Alltoall(sent_.data(), 1, MPI_INT, received_.data(), 1, MPI_INT, MPI_COMM_WORLD);
  std::exclusive_scan(sent_.begin(), sent_.end(), sent_starts_.begin(), 0);
  std::exclusive_scan(received_.begin(), received_.end(), received_starts_.begin(), 0);
  std::vector<int> next = sent_starts_;
  for (int64_t p = 0; p < count; ++p) {
    const int64_t place = places_[p] = next[places_[p]]++;
    std::copy_n(positions + 3 * p, 3, outgoing + 4 * place);
    if (weights != nullptr) outgoing[4 * place + 3] = weights[p];
  }
  MPI_Datatype particle;
  MPI_Type_contiguous(4, MPI_DOUBLE, &particle);
  MPI_Type_commit(&particle);
  MPI_Alltoallv(outgoing, sent_.data(), sent_starts_.data(), particle, incoming_.data<double>(),
                received_.data(), received_starts_.data(), particle, MPI_COMM_WORLD);
  MPI_Type_free(&particle);
  return received_starts_.back() + received_.back();
}

Tensor ParticlesByHand::deposit(const Tensor& weights) {
  const auto plane = static_cast<int>(side_ * side_);
  double* grid = padded_.data<double>();
  if (method_ == Method::kWholeGrid) {
    double* whole = whole_.data<double>();
    std::fill_n(whole, whole_.numel(), 0);
    cloud_in_cell<true>(whole, side_, 0, positions_.data<double>(), weights.data<double>(),
                        values_.numel());
    for (int at = 0; at < plane; ++at) whole[at] += whole[side_ * plane + at];
    MPI_Reduce_scatter_block(whole, grid, static_cast<int>(planes_ * plane), MPI_DOUBLE, MPI_SUM,
                             MPI_COMM_WORLD);
    return slab();
  }
  std::fill_n(grid, (planes_ + 1) * plane, 0);
  if (method_ == Method::kRoute) {
    const int64_t count = route(weights.data<double>());
    const double* particles = incoming_.data<double>();
    cloud_in_cell<true, 4, 4>(grid, side_, rank_ * planes_, particles, particles + 3, count);
  } else {
    cloud_in_cell<true>(grid, side_, rank_ * planes_, positions_.data<double>(),
                        weights.data<double>(), values_.numel());
  }
  double* arrived = grid + (planes_ + 1) * plane;
  MPI_Sendrecv(grid + planes_ * plane, plane, MPI_DOUBLE, (rank_ + 1) % ranks_, 0, arrived, plane,
               MPI_DOUBLE, (rank_ + ranks_ - 1) % ranks_, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  for (int at = 0; at < plane; ++at) grid[at] += arrived[at];
  return slab();
}

Tensor ParticlesByHand::interpolate() {
  const auto plane = static_cast<int>(side_ * side_);
  double* grid = padded_.data<double>();
  double* values = values_.data<double>();
  if (method_ == Method::kWholeGrid) {
    double* whole = whole_.data<double>();
    const auto own = static_cast<int>(planes_ * plane);
    MPI_Allgather(grid, own, MPI_DOUBLE, whole, own, MPI_DOUBLE, MPI_COMM_WORLD);
    std::copy_n(whole, plane, whole + side_ * plane);
    cloud_in_cell<false>(whole, side_, 0, positions_.data<double>(), values, values_.numel());
    return values_;
  }
  MPI_Sendrecv(grid, plane, MPI_DOUBLE, (rank_ + ranks_ - 1) % ranks_, 0, grid + planes_ * plane,
               plane, MPI_DOUBLE, (rank_ + 1) % ranks_, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  if (method_ == Method::kNone) {
    cloud_in_cell<false>(grid, side_, rank_ * planes_, positions_.data<double>(), values,
                         values_.numel());
    return values_;
  }
  const int64_t count = route(nullptr);
  cloud_in_cell<false, 4>(grid, side_, rank_ * planes_, incoming_.data<double>(),
                          answers_.data<double>(), count);
  double* returned = outgoing_.data<double>();
  MPI_Alltoallv(answers_.data<double>(), received_.data(), received_starts_.data(), MPI_DOUBLE,
                returned, sent_.data(), sent_starts_.data(), MPI_DOUBLE, MPI_COMM_WORLD);
  for (size_t p = 0; p < places_.size(); ++p) values[p] = returned[places_[p]];
  return values_;
}

}  // namespace shardtensor::tools
