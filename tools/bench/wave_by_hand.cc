#include "tools/bench/wave_by_hand.h"

#include <mpi.h>

#include <utility>

namespace shardtensor::tools {
namespace {

constexpr int64_t kGhosts = kWaveRadius;

// All of these targets have fused multiply-adds, which this file may use. GCC 11 cannot choose
// among the levels of x86-64.
#if defined(__x86_64__) && __GNUC__ == 11
__attribute__((target_clones("avx512f", "fma", "default")))
#elif defined(__x86_64__)
__attribute__((target_clones("arch=x86-64-v4", "arch=x86-64-v3", "default")))
#endif
void update_plane(float* __restrict next, const float* __restrict u, const float* __restrict before,
                  int64_t side) {
  const int64_t row = side + 2 * kGhosts;
  const int64_t plane = row * row;
  for (int64_t first = kGhosts * row + kGhosts; first < (side + kGhosts) * row; first += row) {
#pragma omp simd
    for (int64_t i = first; i < first + side; ++i) {
      float lap = 3 * kWaveWeights[0] * u[i];
#pragma GCC unroll 4
      for (int k = 1; k <= kWaveRadius; ++k) {
        lap += kWaveWeights[k] * (u[i - k * plane] + u[i + k * plane] + u[i - k * row] +
                                  u[i + k * row] + u[i - k] + u[i + k]);
      }
      next[i] = 2 * u[i] - before[i] + kWaveCourant * lap;
    }
  }
}

}  // namespace

WaveByHand::WaveByHand(const World& world, int64_t side)
    : side_(side),
      planes_(side / world.size()),
      below_(world.rank() > 0 ? world.rank() - 1 : MPI_PROC_NULL),
      above_(world.rank() + 1 < world.size() ? world.rank() + 1 : MPI_PROC_NULL),
      u_(Tensor::zeros({planes_ + 2 * kGhosts, side + 2 * kGhosts, side + 2 * kGhosts},
                       DType::kFloat32)) {
  const Tensor cells = owned();
  auto* const first = cells.data<float>();
  for (int64_t z = 0; z < planes_; ++z) {
    for (int64_t y = 0; y < side; ++y) {
      float* const row = first + z * cells.strides()[0] + y * cells.strides()[1];
      for (int64_t x = 0; x < side; ++x) row[x] = initial_wave(world.rank() * planes_ + z, y, x);
    }
  }
  before_ = u_.clone();
  next_ = u_.clone();
}

void WaveByHand::step() {
  const int64_t plane = u_.strides()[0];
  const auto count = static_cast<int>(kGhosts * plane);
  auto* const u = u_.data<float>();
  std::array<MPI_Request, 4> requests = {};
  MPI_Irecv(u, count, MPI_FLOAT, below_, 0, MPI_COMM_WORLD, requests.data());
  MPI_Irecv(u + (planes_ + kGhosts) * plane, count, MPI_FLOAT, above_, 1, MPI_COMM_WORLD,
            &requests[1]);
  MPI_Isend(u + planes_ * plane, count, MPI_FLOAT, above_, 0, MPI_COMM_WORLD, &requests[2]);
  MPI_Isend(u + kGhosts * plane, count, MPI_FLOAT, below_, 1, MPI_COMM_WORLD, &requests[3]);
  const auto update = [&](int64_t start, int64_t stop) {
    for (int64_t at = (start + kGhosts) * plane; at < (stop + kGhosts) * plane; at += plane)
      update_plane(next_.data<float>() + at, u + at, before_.data<float>() + at, side_);
  };
  const int64_t start = below_ == MPI_PROC_NULL ? 0 : kGhosts;
  const int64_t stop = above_ == MPI_PROC_NULL ? planes_ : planes_ - kGhosts;
  update(start, stop);
  MPI_Waitall(requests.size(), requests.data(), MPI_STATUSES_IGNORE);
  update(0, start);
  update(stop, planes_);
  std::swap(before_, u_);
  std::swap(u_, next_);
}

Tensor WaveByHand::owned() const {
  return u_.slice({{kGhosts, kGhosts, kGhosts}, {planes_, side_, side_}});
}

}  // namespace shardtensor::tools
