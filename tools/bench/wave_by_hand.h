#pragma once

#include <shardtensor/shardtensor.h>

#include <array>
#include <cstdint>

namespace shardtensor::tools {

// The case solves the wave equation on a cube that is 0 beyond its edges. A step is next = 2 u -
// before + c lap(u), with a Laplacian of order 8.
inline constexpr int kWaveRadius = 4;
inline constexpr std::array<float, kWaveRadius + 1> kWaveWeights = {-205.F / 72, 8.F / 5, -1.F / 5,
                                                                    8.F / 315, -1.F / 560};
inline constexpr float kWaveCourant = 0.1F;

/// Returns the field's value at the first two times.
inline float initial_wave(int64_t z, int64_t y, int64_t x) {
  return static_cast<float>((z * 53 + y * 31 + x * 7) % 101) / 101;
}

/// This is the loop that an expert writes. It has slabs of planes, ghost cells in place, messages
/// hidden behind the interior, and the processor's widest vectors. Its arrays are on huge pages,
/// like ours.
class WaveByHand {
 public:
  /// The number of ranks has to divide `side`, and leave each rank at least `2 * kWaveRadius`
  /// planes.
  WaveByHand(const World& world, int64_t side);

  void step();
  Tensor owned() const;

 private:
  int64_t side_;
  int64_t planes_;
  int below_;
  int above_;
  Tensor before_;
  Tensor u_;
  Tensor next_;
};

}  // namespace shardtensor::tools
