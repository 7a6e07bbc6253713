#include "tools/bench/simulation/cg_by_hand.h"

#include <mpi.h>

namespace shardtensor::tools {
namespace {

double summed_over_ranks(double term) {
  MPI_Allreduce(MPI_IN_PLACE, &term, 1, MPI_DOUBLE, MPI_SUM, MPI_COMM_WORLD);
  return term;
}

// Sets a row of the product, and returns its inner product with `p`. `plane` is 0 in two
// dimensions.
double multiply_row(double* __restrict q, const double* __restrict p, int64_t side, int64_t plane) {
  const int64_t row = side + 2;
  double sum = 0;
  if (plane == 0) {
#pragma omp simd reduction(+ : sum)
    for (int64_t i = 0; i < side; ++i) {
      q[i] = 4 * p[i] - p[i - 1] - p[i + 1] - p[i - row] - p[i + row];
      sum += p[i] * q[i];
    }
    return sum;
  }
#pragma omp simd reduction(+ : sum)
  for (int64_t i = 0; i < side; ++i) {
    q[i] = 6 * p[i] - p[i - 1] - p[i + 1] - p[i - row] - p[i + row] - p[i - plane] - p[i + plane];
    sum += p[i] * q[i];
  }
  return sum;
}

}  // namespace

CgByHand::CgByHand(const ShardTensor& b)
    : b_(b.local().clone()), x_(b_.clone()), residual_(b_.clone()), product_(b_.clone()) {
  Shape padded = b_.shape();
  for (int64_t& extent : padded) extent += 2;
  direction_ = Tensor::zeros(padded, DType::kFloat64);
  const World& world = b.mesh().world();
  below_ = world.rank() > 0 ? world.rank() - 1 : MPI_PROC_NULL;
  above_ = world.rank() + 1 < world.size() ? world.rank() + 1 : MPI_PROC_NULL;
}

void CgByHand::exchange_ghosts() {
  auto* const p = direction_.data<double>();
  const int64_t slab = direction_.strides()[0];
  const int64_t own = b_.shape()[0];
  const auto shift = [&](int64_t from, int receiver, int64_t to, int sender) {
    MPI_Sendrecv(p + from * slab, static_cast<int>(slab), MPI_DOUBLE, receiver, 0, p + to * slab,
                 static_cast<int>(slab), MPI_DOUBLE, sender, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE);
  };
  shift(own, above_, 0, below_);
  shift(1, below_, own + 1, above_);
}

void CgByHand::solve() {
  const int64_t side = b_.shape()[1];
  const int64_t count = b_.numel();
  const int64_t plane = b_.ndim() == 3 ? direction_.strides()[0] : 0;
  const int64_t rows_per_plane = b_.ndim() == 3 ? side : b_.shape()[0];
  const double* b = b_.data<double>();
  auto* x = x_.data<double>();
  auto* r = residual_.data<double>();
  auto* q = product_.data<double>();
  auto* const padded = direction_.data<double>();
  // Calls `fn` with each row of the direction, and the row's place in the other arrays.
  const auto for_each_row = [&](const auto& fn) {
    for (int64_t z = 0, first = 0; first < count; ++z) {
      for (int64_t y = 0; y < rows_per_plane; ++y, first += side)
        fn(padded + (z + 1) * plane + (y + 1) * (side + 2) + 1, first);
    }
  };

  double rho = 0;
  for_each_row([&](double* p, int64_t first) {
#pragma omp simd reduction(+ : rho)
    for (int64_t i = 0; i < side; ++i) {
      x[first + i] = 0;
      p[i] = r[first + i] = b[first + i];
      rho += p[i] * p[i];
    }
  });
  rho = summed_over_ranks(rho);
  for (int iteration = 0; iteration < kPoissonIterations; ++iteration) {
    exchange_ghosts();
    double curvature = 0;
    for_each_row(
        [&](double* p, int64_t first) { curvature += multiply_row(q + first, p, side, plane); });
    const double alpha = rho / summed_over_ranks(curvature);
    double square = 0;
#pragma omp simd simdlen(32) reduction(+ : square)
    for (int64_t i = 0; i < count; ++i) {
      r[i] -= alpha * q[i];
      square += r[i] * r[i];
    }
    square = summed_over_ranks(square);
    const double beta = square / rho;
    rho = square;
    for_each_row([&](double* p, int64_t first) {
#pragma omp simd
      for (int64_t i = 0; i < side; ++i) {
        x[first + i] += alpha * p[i];
        p[i] = r[first + i] + beta * p[i];
      }
    });
  }
}

}  // namespace shardtensor::tools
