#include <mpi.h>
#include <shardtensor/shardtensor.h>

#include <algorithm>
#include <array>
#include <utility>

#include "tools/bench/cases.h"

namespace shardtensor::tools {
namespace {

constexpr double kAlpha = 0.2;

double initial(int64_t y, int64_t x) { return static_cast<double>((y * 31 + x * 7) % 101); }

SHARDTENSOR_ANY_VECTORS void update_row(double* __restrict out, const double* __restrict in,
                                        int64_t pitch, int64_t count) {
#pragma omp simd
  for (int64_t x = 0; x < count; ++x) {
    out[x] = in[x] + kAlpha * (in[x - pitch] + in[x + pitch] + in[x - 1] + in[x + 1] - 4 * in[x]);
  }
}

// This is the loop that an expert writes. It has slabs of rows, ghost cells in place, messages
// hidden behind the interior, and vector code. Its arrays are on huge pages, like ours.
class HandWritten {
 public:
  HandWritten(const World& world, int64_t side)
      : side_(side),
        rows_(side / world.size()),
        pitch_(side + 2),
        above_((world.rank() + world.size() - 1) % world.size()),
        below_((world.rank() + 1) % world.size()),
        u_(Tensor::zeros({rows_ + 2, pitch_}, DType::kFloat64)),
        next_(u_.clone()) {
    for (int64_t y = 0; y < rows_; ++y) {
      double* row = u_.data<double>() + (y + 1) * pitch_ + 1;
      for (int64_t x = 0; x < side; ++x) row[x] = initial(world.rank() * rows_ + y, x);
    }
  }

  void step() {
    auto* u = u_.data<double>();
    auto* next = next_.data<double>();
    const auto count = static_cast<int>(side_);
    const auto row = [&](int64_t y) { return u + y * pitch_ + 1; };
    std::array<MPI_Request, 4> requests = {};
    MPI_Irecv(row(0), count, MPI_DOUBLE, above_, 0, MPI_COMM_WORLD, requests.data());
    MPI_Irecv(row(rows_ + 1), count, MPI_DOUBLE, below_, 1, MPI_COMM_WORLD, &requests[1]);
    MPI_Isend(row(rows_), count, MPI_DOUBLE, below_, 0, MPI_COMM_WORLD, &requests[2]);
    MPI_Isend(row(1), count, MPI_DOUBLE, above_, 1, MPI_COMM_WORLD, &requests[3]);
    for (int64_t y = 1; y <= rows_; ++y) {
      row(y)[-1] = row(y)[side_ - 1];
      row(y)[side_] = row(y)[0];
    }
    const auto update = [&](int64_t y) {
      update_row(next + y * pitch_ + 1, row(y), pitch_, side_);
    };
    for (int64_t y = 2; y < rows_; ++y) update(y);
    MPI_Waitall(requests.size(), requests.data(), MPI_STATUSES_IGNORE);
    update(1);
    update(rows_);
    std::swap(u_, next_);
  }

  Tensor owned() const { return u_.slice({{1, 1}, {rows_, side_}}); }

 private:
  int64_t side_;
  int64_t rows_;
  int64_t pitch_;
  int above_;
  int below_;
  Tensor u_;
  Tensor next_;
};

class Ours {
 public:
  Ours(const DeviceMesh& mesh, int64_t side)
      : u_(with_halo(from_function<double>(ShardSpec(mesh, {side, side}, {Shard(0)}),
                                           [](const Shape& i) { return initial(i[0], i[1]); }),
                     {.width = {1, 1}, .boundary = {Periodic(), Periodic()}})),
        next_(empty_like(u_)) {}

  void step() {
    stencil<double>(next_, u_, [] SHARDTENSOR_FN(At<double> at) {
      return at(0, 0) + kAlpha * (at(-1, 0) + at(1, 0) + at(0, -1) + at(0, 1) - 4 * at(0, 0));
    });
    std::swap(u_, next_);
  }

  Tensor owned() const { return u_.local(); }

 private:
  ShardTensor u_;
  ShardTensor next_;
};

}  // namespace

Times time_heat(const BenchContext& context, int64_t side) {
  HandWritten by_hand(context.mpi_mesh.world(), side);
  Ours on_mpi(context.mpi_mesh, side);
  Ours on_gloo(context.gloo_mesh, side);
  // All variants take the same steps, so they end with the same bits.
  const auto matches = [&](const Ours& ours) {
    return ours.owned().to_vector<double>() == by_hand.owned().to_vector<double>();
  };
  return run_benchmark({{kOursMpi, [&] { on_mpi.step(); }, [&] { return matches(on_mpi); }},
                        {kOursGloo, [&] { on_gloo.step(); }, [&] { return matches(on_gloo); }},
                        {kPlainMpi, [&] { by_hand.step(); }, [&] { return matches(on_mpi); }}},
                       context.rounds,
                       static_cast<int>(std::clamp<int64_t>((1 << 25) / (side * side), 1, 200)));
}

}  // namespace shardtensor::tools
