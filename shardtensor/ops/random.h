#pragma once

// An element's value depends on the seed, on how many tensors were drawn before, and on its
// row-major position, and so not on the layout. Nothing is sent.

#include <memory>
#include <optional>

#include "shardtensor/base/random_state.h"
#include "shardtensor/core/shard_tensor.h"

namespace shardtensor {

/// A `Generator` is a handle on one rank's `RandomState`. All members of a mesh must draw from
/// equal states; if they do not, their next collective call on the mesh throws.
class Generator {
 public:
  explicit Generator(uint64_t seed = 0)
      : state_(std::make_shared<RandomState>(RandomState{seed})) {}

  /// Returns the default generator, which calls use if they are given none. It starts with the seed
  /// 0.
  static Generator of(const World& world);

  RandomState state() const { return *state_; }
  void set_state(const RandomState& state) const { *state_ = state; }

 private:
  std::shared_ptr<RandomState> state_;
};

/// Starts this rank's default generator afresh.
inline void manual_seed(const World& world, uint64_t seed) {
  Generator::of(world).set_state({seed});
}

struct UniformOptions {
  double low = 0;
  double high = 1;
  DType dtype = DType::kFloat64;
  std::optional<Generator> generator = {};
};

/// Draws values from `low` up to, but not including, `high`, with both rounded to the dtype.
ShardTensor uniform(const ShardSpec& spec, const UniformOptions& options = {});

struct NormalOptions {
  double mean = 0;
  /// The parts of a complex number each have half the variance.
  double stddev = 1;
  DType dtype = DType::kFloat64;
  std::optional<Generator> generator = {};
};

ShardTensor normal(const ShardSpec& spec, const NormalOptions& options = {});

struct RandintOptions {
  DType dtype = DType::kInt64;
  std::optional<Generator> generator = {};
};

/// Draws integers from `low` up to, but not including, `high`.
ShardTensor randint(const ShardSpec& spec, int64_t low, int64_t high,
                    const RandintOptions& options = {});

struct DropoutOptions {
  /// If this is false, the result is a copy and nothing is drawn.
  bool training = true;
  std::optional<Generator> generator = {};
};

/// Sets each element to 0 with probability `p`, and divides the rest by 1 - p. Collective if `x` is
/// `Partial`.
ShardTensor dropout(const ShardTensor& x, double p = 0.5, const DropoutOptions& options = {});

}  // namespace shardtensor
