#pragma once

#include <vector>

#include "shardtensor/core/tensor_state.h"
#include "shardtensor/nn/module.h"

namespace shardtensor::internal {

/// Pairs one of a module's tensors with the tensor that the module uses in its place.
struct ParameterOverride {
  ShardTensor original;
  ShardTensor substitute;
};

/// While this lives, the handles on the originals stand for their substitutes.
class Substitution {
 public:
  /// The `overrides` have to outlive this.
  explicit Substitution(const std::vector<ParameterOverride>& overrides);
  Substitution(const Substitution&) = delete;
  Substitution& operator=(const Substitution&) = delete;
  ~Substitution();

 private:
  const std::vector<ParameterOverride>& overrides_;
  std::vector<TensorState> before_;
};

/// Returns a module's `outputs`, with a copy of each that shares the storage of one of the
/// `substitutes`. A result that is a substituted handle, or a view of one, would change back with
/// it.
nn::Value apart_from(const std::vector<ShardTensor>& substitutes, const nn::Value& outputs);

/// Calls a module, whose handles stand for the substitutes meanwhile.
nn::Value call_with(const std::vector<ParameterOverride>& overrides, nn::Module& module,
                    const nn::Arguments& arguments);

}  // namespace shardtensor::internal
