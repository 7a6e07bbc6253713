// This file is built as the manual builds a user's: at plain -O2, and without NDEBUG.

#include <algorithm>
#include <cmath>
#include <utility>

#include "tools/bench/cases.h"
#include "tools/bench/wave_by_hand.h"

namespace shardtensor::tools {
namespace {

inline float laplacian(At<float> u) {
  float sum = 3 * kWaveWeights[0] * u(0, 0, 0);
  for (int k = 1; k <= kWaveRadius; ++k) {
    sum += kWaveWeights[k] *
           (u(-k, 0, 0) + u(k, 0, 0) + u(0, -k, 0) + u(0, k, 0) + u(0, 0, -k) + u(0, 0, k));
  }
  return sum;
}

ShardTensor initial_field(const DeviceMesh& mesh, int64_t side) {
  return with_halo(
      from_function<float>(ShardSpec(mesh, {side, side, side}, {Shard(0)}),
                           [](const Shape& i) { return initial_wave(i[0], i[1], i[2]); }),
      {.width = {kWaveRadius, kWaveRadius, kWaveRadius}});
}

class OurWave {
 public:
  OurWave(const DeviceMesh& mesh, int64_t side)
      : before_(initial_field(mesh, side)), u_(initial_field(mesh, side)), next_(empty_like(u_)) {}

  void step() {
    stencil<float>(next_, u_, before_, [](At<float> u, At<float> before) {
      return 2 * u(0, 0, 0) - before(0, 0, 0) + kWaveCourant * laplacian(u);
    });
    std::swap(before_, u_);
    std::swap(u_, next_);
  }

  Tensor owned() const { return u_.local(); }

 private:
  ShardTensor before_;
  ShardTensor u_;
  ShardTensor next_;
};

}  // namespace

Times time_wave(const BenchContext& context, int64_t side) {
  WaveByHand by_hand(context.mpi_mesh.world(), side);
  OurWave on_mpi(context.mpi_mesh, side);
  OurWave on_gloo(context.gloo_mesh, side);
  // All variants take the same steps. The hand-written loop fuses multiply-adds, so its rounding
  // differs.
  const auto matches = [&](const OurWave& ours) {
    return std::ranges::equal(ours.owned().to_vector<float>(), by_hand.owned().to_vector<float>(),
                              [](float a, float b) { return std::abs(a - b) < 1e-3F; });
  };
  return run_benchmark(
      {{kOursMpi, [&] { on_mpi.step(); }, [&] { return matches(on_mpi); }},
       {kOursGloo, [&] { on_gloo.step(); }, [&] { return matches(on_gloo); }},
       {kPlainMpi, [&] { by_hand.step(); }, [&] { return matches(on_mpi); }}},
      context.rounds,
      static_cast<int>(std::clamp<int64_t>((1 << 25) / (side * side * side), 1, 20)));
}

}  // namespace shardtensor::tools
