#include "shardtensor/nn/parallel/parameter_overrides.h"

#include <algorithm>

#include "shardtensor/autograd/recompute_context.h"
#include "shardtensor/nn/value_tree.h"
#include "shardtensor/ops/elementwise.h"

namespace shardtensor::internal {
namespace {

constexpr const char* kCalling = "Module";

}  // namespace

Substitution::Substitution(const std::vector<ParameterOverride>& overrides)
    : overrides_(overrides) {
  before_.reserve(overrides.size());
  for (const auto& [original, substitute] : overrides) {
    before_.push_back(original.state(kCalling));
    rebind(original, substitute.state(kCalling));
  }
}

Substitution::~Substitution() {
  for (; !before_.empty(); before_.pop_back())
    rebind(overrides_[before_.size() - 1].original, std::move(before_.back()));
}

nn::Value apart_from(const std::vector<ShardTensor>& substitutes, const nn::Value& outputs) {
  return map_tensors(outputs, [&](const nn::Value& output) -> nn::Value {
    if (output.kind() != nn::Value::Kind::kTensor) return output;
    const Storage* storage = &output.tensor().state(kCalling).storage();
    const bool is_shared = std::ranges::any_of(substitutes, [&](const ShardTensor& substitute) {
      return &substitute.state(kCalling).storage() == storage;
    });
    return is_shared ? clone(output.tensor()) : output;
  });
}

nn::Value call_with(const std::vector<ParameterOverride>& overrides, nn::Module& module,
                    const nn::Arguments& arguments) {
  if (overrides.empty()) return module(arguments);
  const RecomputeContext substituted = [overrides](absl::FunctionRef<void()> fn) {
    const Substitution substitution(overrides);
    fn();
  };
  std::vector<ShardTensor> substitutes;
  substitutes.reserve(overrides.size());
  for (const auto& [original, substitute] : overrides) substitutes.push_back(substitute);
  nn::Value outputs;
  run_in_contexts({&substituted, 1}, [&] { outputs = apart_from(substitutes, module(arguments)); });
  return outputs;
}

}  // namespace shardtensor::internal
