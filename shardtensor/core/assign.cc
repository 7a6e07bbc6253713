#include "shardtensor/core/assign.h"

#include <array>
#include <optional>

#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/lazy_evaluator.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/view.h"

namespace shardtensor::internal {

namespace {

ShardTensor zero_like(const ShardTensor& x) {
  return zeros(replicated_spec(x.mesh(), {}), x.dtype());
}

// This primitive writes its first input into its second. For derivatives, a target that is a view
// stands for its base, which keeps its other elements.
class Overwrite final : public Primitive {
 public:
  explicit Overwrite(std::optional<View> view)
      : Primitive(Effect::kWrite), view_(std::move(view)) {}

  uint64_t hash() const override { return hash_of("Overwrite"); }

  Tensors evaluate(Inputs inputs) const override {
    write(inputs[1], inputs[0]);
    return {inputs[1]};
  }

  Tensors defer(Inputs inputs, LazyEvaluator& evaluator) const override {
    return {evaluator.write(inputs[1], evaluator.read(inputs[0]))};
  }

  Tensors vjp(const BackwardContext& context) const override {
    const ShardTensor& gradient = context.gradient();
    if (!view_) return {gradient, {}};
    if (!context.wants(1)) return {apply_view(gradient, *view_), {}};
    if (!context.is_differentiated && thread_context.evaluator == nullptr)
      return run_gradient_kernels(context, [&] { return split_in_place(gradient); });
    const ShardTensor rest = copy_as(gradient, gradient.spec(), gradient.dtype());
    overwrite(apply_view(rest, *view_), zero_like(rest));
    return {apply_view(gradient, *view_), rest};
  }

  Tensors jvp(const ForwardContext& context) const override {
    if (!view_) return {context.tangent()};
    const ShardTensor& base = context.outputs[0];
    const auto or_zero = [&](const ShardTensor& x) { return x.defined() ? x : zero_like(base); };
    const ShardTensor tangent =
        copy_as(or_zero(context.tangents[1]), without_partial(base.spec()), base.dtype());
    overwrite(apply_view(tangent, *view_), or_zero(context.tangents[0]));
    return {tangent};
  }

 private:
  // Reusing the gradient's storage makes `backward` through n writes to slices linear in n.
  Tensors split_in_place(const ShardTensor& gradient) const {
    const ShardTensor rest = is_sole_owner(gradient)
                                 ? wrap(gradient.spec(), gradient.local())
                                 : copy_as(gradient, gradient.spec(), gradient.dtype());
    const ShardTensor place = apply_view(rest, *view_);
    const ShardTensor of_value = copy_as(place, place.spec(), place.dtype());
    write(place, zero_like(rest));
    return {of_value, rest};
  }

  std::optional<View> view_;
};

}  // namespace

void overwrite(const ShardTensor& target, const ShardTensor& value) {
  const ViewOf* view_of = target.shared_state()->view_of.get();
  dispatch(Overwrite(view_of != nullptr ? std::optional(view_of->view) : std::nullopt),
           std::array{value, target});
}

}  // namespace shardtensor::internal
