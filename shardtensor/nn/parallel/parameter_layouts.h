#pragma once

// These functions choose the layouts of a module's parameters, and move the parameters to them.

#include <map>
#include <vector>

#include "shardtensor/nn/module.h"

namespace shardtensor::internal {

/// Returns `spec` with `axis` replicating the tensor.
ShardSpec replicated_along(const ShardSpec& spec, int axis);

/// Returns `spec` with `axis`, which replicates it, sharding `dim`, which no axis does. The
/// dimension consists of equal `blocks`, which the ranks share as evenly as they can.
ShardSpec cut_along(const ShardSpec& spec, int axis, int dim, int64_t blocks);

/// Returns `spec` with `axis`, which replicates it, sharding the unsharded dimension that it cuts
/// most evenly, if there is one.
ShardSpec sharded_along(const ShardSpec& spec, int axis);

/// Returns the spec that a parameter gets if it is registered under `spec`. It differs only for a
/// replicated one under `nn::sharded_construction`. A layer draws its values under this spec.
ShardSpec spec_for_new_parameter(const ShardSpec& spec);

/// Maps each parameter of a module that has provisional axes to the registration's list of them.
using ProvisionalAxes = std::map<const TensorState*, std::vector<int>*>;
ProvisionalAxes provisional_axes_in(nn::Module& module);

/// Makes every handle on a module's tensor stand for `replacement` from now on. What was made from
/// the tensor earlier keeps the old values, so using that throws.
void replace_for_good(const nn::NamedTensor& registered, const ShardTensor& replacement);

}  // namespace shardtensor::internal
