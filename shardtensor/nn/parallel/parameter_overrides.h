#pragma once

#include <vector>

#include "shardtensor/nn/module.h"

namespace shardtensor::internal {

/// A tensor that a module uses in place of one of its own.
struct ParameterOverride {
  ShardTensor original;
  ShardTensor substitute;
};

/// Calls a module, whose handles stand for the substitutes meanwhile.
nn::Value call_with(const std::vector<ParameterOverride>& overrides, nn::Module& module,
                    const nn::Arguments& arguments);

}  // namespace shardtensor::internal
