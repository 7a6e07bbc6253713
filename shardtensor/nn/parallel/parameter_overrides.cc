#include "shardtensor/nn/parallel/parameter_overrides.h"

#include <algorithm>

#include "shardtensor/autograd/recompute_context.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/nn/value_tree.h"
#include "shardtensor/ops/elementwise.h"

namespace shardtensor::internal {
namespace {

constexpr const char* kCalling = "Module";

class Substitution {
 public:
  explicit Substitution(const std::vector<ParameterOverride>& overrides) : overrides_(overrides) {
    before_.reserve(overrides.size());
    for (const auto& [original, substitute] : overrides) {
      before_.push_back(original.state(kCalling));
      rebind(original, substitute.state(kCalling));
    }
  }
  Substitution(const Substitution&) = delete;
  Substitution& operator=(const Substitution&) = delete;
  ~Substitution() {
    for (; !before_.empty(); before_.pop_back())
      rebind(overrides_[before_.size() - 1].original, std::move(before_.back()));
  }

 private:
  const std::vector<ParameterOverride>& overrides_;
  std::vector<TensorState> before_;
};

}  // namespace

nn::Value call_with(const std::vector<ParameterOverride>& overrides, nn::Module& module,
                    const nn::Arguments& arguments) {
  if (overrides.empty()) return module(arguments);
  const RecomputeContext substituted = [overrides](absl::FunctionRef<void()> fn) {
    const Substitution substitution(overrides);
    fn();
  };
  // A result that is one of those handles, or a view of one, would change back with it.
  const auto own = [&](const nn::Value& output) -> nn::Value {
    if (output.kind() != nn::Value::Kind::kTensor) return output;
    const Storage* storage = &output.tensor().state(kCalling).storage();
    const bool is_shared =
        std::ranges::any_of(overrides, [&](const ParameterOverride& parameter_override) {
          return &parameter_override.substitute.state(kCalling).storage() == storage;
        });
    return is_shared ? clone(output.tensor()) : output;
  };
  nn::Value outputs;
  run_in_contexts({&substituted, 1}, [&] { outputs = map_tensors(module(arguments), own); });
  return outputs;
}

}  // namespace shardtensor::internal
