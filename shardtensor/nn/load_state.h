#pragma once

#include "shardtensor/nn/module.h"

namespace shardtensor::internal {

/// Copies `given` into `own`, as `Module::load_state_dict` says.
void load_state(const nn::StateDict& own, const nn::StateDict& given,
                const nn::LoadOptions& options);

}  // namespace shardtensor::internal
