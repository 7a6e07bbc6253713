#pragma once

#include <shardtensor/shardtensor.h>

#include <cstdint>
#include <vector>

namespace shardtensor::tools {

/// These are the cloud-in-cell loops that an expert writes, for a periodic unit cube of `side`
/// nodes a side, in slabs. They check nothing, and their arrays are on huge pages, like ours.
class ParticlesByHand {
 public:
  /// Says what is done about particles outside the rank's slab.
  enum class Method : uint8_t {
    kNone,       ///< There are none, so one ghost plane is exchanged.
    kRoute,      ///< They go to their owners.
    kWholeGrid,  ///< Each rank has a copy of the whole grid.
  };

  /// The tensors are this rank's, and are compact and float64. The number of ranks divides `side`.
  ParticlesByHand(const World& world, int64_t side, Method method, Tensor positions);

  /// Returns the slab, with the `weights` deposited on it.
  Tensor deposit(const Tensor& weights);
  /// Returns the values of the slab at the particles.
  Tensor interpolate();
  Tensor slab() const;

 private:
  int64_t route(const double* weights);

  int rank_;
  int ranks_;
  int64_t side_;
  int64_t planes_;
  Method method_;
  Tensor positions_;
  Tensor values_;
  Tensor padded_;
  Tensor whole_;
  Tensor outgoing_;
  Tensor incoming_;
  Tensor answers_;
  std::vector<int> places_;
  std::vector<int> sent_, sent_starts_, received_, received_starts_;
};

}  // namespace shardtensor::tools
