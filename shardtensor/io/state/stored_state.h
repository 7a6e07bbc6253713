#pragma once

#include <map>
#include <set>
#include <string>
#include <vector>

#include "shardtensor/nn/module.h"

namespace shardtensor::internal {

/// Maps the name of each stored tensor to the tensors that it consists of. If there are several,
/// they have one shape and dtype, and are joined along dimension 0.
using StoredState = std::map<std::string, std::vector<ShardTensor>>;

/// Stores each tensor by itself, under its own name.
StoredState under_own_names(const nn::StateDict& state);

/// Returns a module's state as PyTorch's modules would store it. The two differ only for
/// `nn::MultiheadAttention`, which keeps its own names if those are among `names_in_file`, or if
/// PyTorch has no layer of its shape.
StoredState under_pytorch_names(const nn::Module& module,
                                const std::set<std::string>& names_in_file = {});

/// Returns the world of the tensors. It throws in the name of `operation` if there are none, or if
/// one is undefined.
World world_of_state(const char* operation, const nn::StateDict& state);

/// Returns the shape of the stored tensor that consists of `parts`.
Shape stored_shape_of(const std::vector<ShardTensor>& parts);

}  // namespace shardtensor::internal
