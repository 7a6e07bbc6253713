#pragma once

#include "shardtensor/nn/module.h"

namespace shardtensor::nn {

struct ClipOptions {
  /// The order of the norm is positive, and may be infinite.
  double ord = 2;
};

/// Scales the gradients by max_norm / (norm + 1e-6) if that is below 1, where the norm is that of
/// all the gradients as one vector. Returns that norm. If it is not finite, the gradients are left
/// as they are.
///
/// The parameters may be sharded, and on several meshes. Collective over the world, or over a
/// sub-mesh that they are all on.
double clip_grad_norm(const NamedTensors& parameters, double max_norm,
                      const ClipOptions& options = {});

}  // namespace shardtensor::nn
