#include "shardtensor/autograd/operator.h"

#include <mutex>
#include <set>

#include "shardtensor/autograd/engine.h"
#include "shardtensor/base/util/scoped_value.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/local_primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor {

using namespace internal;

namespace {

// Returns a copy of `name` that is never freed, because graphs and transports keep the names of
// calls.
const char* interned(const std::string& name) {
  static std::mutex mutex;
  static auto& names = *new std::set<std::string>;
  const std::lock_guard lock(mutex);
  return names.insert(name.empty() ? "Operator" : name).first->c_str();
}

// This primitive passes on its first input, which was computed from the others in a way that the
// graph does not show. Differentiating it throws, where leaving that way out would give a wrong
// result.
class OpaqueGradient final : public Primitive {
 public:
  uint64_t hash() const override { return hash_of("OpaqueGradient"); }
  Tensors evaluate(Inputs inputs) const override { return {detached(inputs[0])}; }
  Tensors vjp(const BackwardContext& /*context*/) const override { refuse(); }
  Tensors jvp(const ForwardContext& /*context*/) const override { refuse(); }

 private:
  [[noreturn]] static void refuse() {
    fail_argument(
        "%s: its gradient function takes values out of the graph, as local(), item(), detach() and "
        "no_grad do, so it cannot be differentiated, as second and forward derivatives need; write "
        "that function with operators alone",
        operation());
  }
};

class UserPrimitive final : public LocalPrimitive {
 public:
  UserPrimitive(Operator op, DType dtype) : op_(std::move(op)), dtype_(dtype) {}

  uint64_t hash() const override { return hash_of("Operator", op_.name); }
  ShardingRule sharding_rule(Inputs /*inputs*/) const override { return op_.rule; }
  DType result_dtype(Inputs /*inputs*/) const override { return dtype_; }

  Tensor run_local(Parts parts, const LocalResult& result) const override {
    Tensor output = result.allocate();
    std::vector<Tensor> inputs;
    inputs.reserve(parts.size());
    for (size_t index = 0; index < parts.size(); ++index)
      inputs.push_back(contiguous(parts[index]));
    run_user_code(result.spec.mesh(), [&] { op_.compute(inputs, output); });
    return output;
  }

  bool saves_input(int /*input*/, WantedInputs /*wanted*/) const override { return true; }

  Tensors vjp(const BackwardContext& context) const override {
    std::vector<ShardTensor> inputs(context.inputs.begin(), context.inputs.end());
    bool has_left_graph = false;
    const std::vector<ShardTensor> returned = [&] {
      // Other nodes may share the gradient, and it may repeat elements in memory.
      const ShardTensor& given = context.gradient();
      // A single element is summed first, so that the function can call `item` on it.
      const bool is_single = given.shape().numel() == 1;
      const ShardTensor own =
          copy_as(given, is_single ? without_partial(given.spec()) : given.spec(), given.dtype());
      const OperatorCall::Pause pause;
      const ScopedValue watch(thread_context.has_left_graph, &has_left_graph);
      return op_.gradient(inputs, own);
    }();
    if (returned.size() != inputs.size()) {
      throw_invalid_argument("its gradient function returned %d tensors for %d inputs",
                             returned.size(), inputs.size());
    }
    Tensors gradients(returned.begin(), returned.end());
    if (!context.is_differentiated || !has_left_graph) return gradients;
    inputs.insert(inputs.begin(), 2, context.gradient());
    for (ShardTensor& gradient : gradients) {
      inputs[0] = gradient;
      if (gradient.defined()) gradient = dispatch(OpaqueGradient(), inputs);
    }
    return gradients;
  }

  Tensors jvp(const ForwardContext& context) const override { return jvp_from_vjp(context); }

 private:
  Operator op_;
  DType dtype_;
};

}  // namespace

ShardTensor Operator::operator()(const Operands& inputs) const {
  const char* label = interned(name);
  const std::vector<ShardTensor> given = on_one_mesh(label, inputs);
  const OperatorCall call(label, given);
  if (!compute) throw_invalid_argument("the operator has no compute function");
  std::vector<ShardTensor> tensors;
  for (const ShardTensor& tensor : given) {
    if (!gradient) refuse_gradient(label, tensor);
    tensors.push_back(dtype ? tensor : converted_to(tensor, result_type(given)));
  }
  return dispatch(UserPrimitive(*this, dtype.value_or(result_type(given))), tensors);
}

}  // namespace shardtensor
