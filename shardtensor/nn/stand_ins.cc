#include "shardtensor/nn/stand_ins.h"

#include <algorithm>

#include "shardtensor/autograd/surroundings.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/nn/value_tree.h"
#include "shardtensor/ops/elementwise.h"

namespace shardtensor::internal {
namespace {

constexpr const char* kCalling = "Module";

class Substitution {
 public:
  explicit Substitution(const std::vector<StandIn>& stand_ins) : stand_ins_(stand_ins) {
    before_.reserve(stand_ins.size());
    for (const auto& [original, substitute] : stand_ins) {
      before_.push_back(original.state(kCalling));
      rebind(original, substitute.state(kCalling));
    }
  }
  Substitution(const Substitution&) = delete;
  Substitution& operator=(const Substitution&) = delete;
  ~Substitution() {
    for (; !before_.empty(); before_.pop_back())
      rebind(stand_ins_[before_.size() - 1].original, std::move(before_.back()));
  }

 private:
  const std::vector<StandIn>& stand_ins_;
  std::vector<TensorState> before_;
};

}  // namespace

nn::Value call_with(const std::vector<StandIn>& stand_ins, nn::Module& module,
                    const nn::Arguments& arguments) {
  if (stand_ins.empty()) return module(arguments);
  const Surrounding substituted = [stand_ins](absl::FunctionRef<void()> fn) {
    const Substitution substitution(stand_ins);
    fn();
  };
  // A result that is one of those handles, or a view of one, would change back with it.
  const auto own = [&](const nn::Value& output) -> nn::Value {
    if (output.kind() != nn::Value::Kind::kTensor) return output;
    const Storage* storage = &output.tensor().state(kCalling).storage();
    const bool is_shared = std::ranges::any_of(stand_ins, [&](const StandIn& stand_in) {
      return &stand_in.substitute.state(kCalling).storage() == storage;
    });
    return is_shared ? clone(output.tensor()) : output;
  };
  nn::Value outputs;
  run_within({substituted}, [&] { outputs = map_tensors(module(arguments), own); });
  return outputs;
}

}  // namespace shardtensor::internal
