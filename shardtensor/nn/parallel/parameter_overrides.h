#pragma once

#include <vector>

#include "shardtensor/nn/module.h"

namespace shardtensor::internal {

/// Pairs one of a module's tensors with the tensor that the module uses in its place.
struct ParameterOverride {
  ShardTensor original;
  ShardTensor substitute;
};

/// Calls a module, whose handles stand for the substitutes meanwhile.
nn::Value call_with(const std::vector<ParameterOverride>& overrides, nn::Module& module,
                    const nn::Arguments& arguments);

}  // namespace shardtensor::internal
