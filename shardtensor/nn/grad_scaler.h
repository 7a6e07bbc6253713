#pragma once

#include <vector>

#include "shardtensor/nn/optimizers.h"

namespace shardtensor::nn {

struct GradScalerOptions {
  double initial_factor = 65536;
  /// The factor doubles after this many steps in a row whose gradients were finite.
  int64_t growth_interval = 2000;
};

/// A `GradScaler` multiplies the loss by a large factor, so that small gradients do not underflow
/// in float16. It skips a step whose gradients have overflowed, and then halves the factor.
class GradScaler {
 public:
  explicit GradScaler(const GradScalerOptions& options = {});

  /// Returns the loss times the factor, in at least float32. Call `backward` on that.
  ShardTensor scale(const ShardTensor& loss) const;
  /// Takes the optimiser's step as if its gradients were divided by the factor, unless one of them
  /// is not finite on some rank. Returns whether it did. The gradients themselves stay scaled.
  /// Collective, as `clip_grad_norm` is. Throws if `update` has not followed its last step.
  bool step(Optimizer& optimizer);
  /// Adjusts the factor. Call this once after the steps of all optimisers.
  void update();

  double factor() const { return factor_; }

 private:
  double factor_;
  int64_t growth_interval_;
  int64_t finite_steps_ = 0;
  bool has_overflowed_ = false;
  std::vector<const Optimizer*> stepped_;
};

}  // namespace shardtensor::nn
