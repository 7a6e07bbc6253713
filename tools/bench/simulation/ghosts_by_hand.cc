#include "tools/bench/simulation/ghosts_by_hand.h"

#include <mpi.h>

namespace shardtensor::tools {
namespace {

template <int kWidth>
void pack(const std::vector<int>& rows, const double* __restrict owned, double* __restrict packed) {
  for (size_t i = 0; i < rows.size(); ++i) {
    for (int k = 0; k < kWidth; ++k) packed[i * kWidth + k] = owned[rows[i] * kWidth + k];
  }
}

template <int kWidth>
void add(const std::vector<int>& rows, const double* __restrict packed, double* __restrict owned) {
  for (size_t i = 0; i < rows.size(); ++i) {
    for (int k = 0; k < kWidth; ++k) owned[rows[i] * kWidth + k] += packed[i * kWidth + k];
  }
}

template <typename T>
void shift(const T* outgoing, int to, T* incoming, int from, size_t count) {
  const auto bytes = static_cast<int>(count * sizeof(T));
  MPI_Sendrecv(outgoing, bytes, MPI_BYTE, to, 0, incoming, bytes, MPI_BYTE, from, 0, MPI_COMM_WORLD,
               MPI_STATUS_IGNORE);
}

}  // namespace

GhostsByHand::GhostsByHand(const std::vector<int>& wanted, int width)
    : width_(width), served_(wanted.size()), buffer_(wanted.size() * width) {
  int rank = 0;
  int size = 0;
  MPI_Comm_rank(MPI_COMM_WORLD, &rank);
  MPI_Comm_size(MPI_COMM_WORLD, &size);
  next_ = (rank + 1) % size;
  previous_ = (rank + size - 1) % size;
  shift(wanted.data(), next_, served_.data(), previous_, wanted.size());
}

void GhostsByHand::gather(const double* owned, double* ghosts) {
  (width_ == 1 ? pack<1> : pack<3>)(served_, owned, buffer_.data());
  shift(buffer_.data(), previous_, ghosts, next_, buffer_.size());
}

void GhostsByHand::scatter_add(const double* ghosts, double* owned) {
  shift(ghosts, next_, buffer_.data(), previous_, buffer_.size());
  (width_ == 1 ? add<1> : add<3>)(served_, buffer_.data(), owned);
}

}  // namespace shardtensor::tools
