// This file defines copies, casts and the parts of complex numbers.

#include "shardtensor/base/strided/cast.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/lazy_evaluator.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/ops/elementwise/elementwise_operator.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor {

using namespace internal;

namespace {

// This primitive takes the real or imaginary part of a complex tensor. The result may share that
// tensor's storage.
class Component final : public LinearPrimitive {
 public:
  explicit Component(bool is_imaginary) : is_imaginary_(is_imaginary) {}

  uint64_t hash() const override { return hash_of("Component", is_imaginary_); }

  Tensors evaluate(Inputs inputs) const override {
    const ShardTensor value = reshard_if_needed(inputs[0], common_spec(inputs, /*is_linear=*/true));
    return {wrap(value.spec(), part_of(value.local(), is_imaginary_))};
  }

  Tensors defer(Inputs inputs, LazyEvaluator& evaluator) const override {
    const ExpressionId value = evaluator.read(inputs[0]);
    return {evaluator.result(
        evaluator.graph().compute(is_imaginary_ ? Opcode::kImaginaryPart : Opcode::kCast,
                                  real_dtype(inputs[0].dtype()), {&value, 1}))};
  }

  Tensors vjp(const BackwardContext& context) const override {
    return {is_imaginary_ ? complex(0, context.gradient()) : context.gradient()};
  }

 private:
  bool is_imaginary_;
};

ShardTensor component(const ShardTensor& x, bool is_imaginary) {
  return dispatch(Component(is_imaginary), x);
}

class MakeComplex final : public LinearPrimitive {
 public:
  uint64_t hash() const override { return hash_of("MakeComplex"); }

  Tensors evaluate(Inputs parts) const override {
    const ShardTensor result = allocate(operation(), common_spec(parts), dtype_for(parts));
    for (const bool is_imaginary : {false, true})
      write(wrap(result.spec(), part_of(result.local(), is_imaginary)),
            parts[is_imaginary ? 1 : 0]);
    return {result};
  }

  Tensors defer(Inputs parts, LazyEvaluator& evaluator) const override {
    ExpressionGraph& graph = evaluator.graph();
    const ShardSpec spec = common_spec(parts);
    const DType dtype = dtype_for(parts);
    const auto read = [&](const ShardTensor& part) {
      return graph.cast(graph.broadcast(evaluator.read(part), spec), real_dtype(dtype));
    };
    return {evaluator.result(
        graph.compute(Opcode::kComplex, dtype, std::array{read(parts[0]), read(parts[1])}))};
  }

  Tensors vjp(const BackwardContext& context) const override {
    return context.for_each_wanted(
        [&](int input) { return component(context.gradient(), input == 1); });
  }

 private:
  static DType dtype_for(Inputs parts) {
    return promote_types(inexact_dtype(result_type(parts)), DType::kComplex64);
  }
};

}  // namespace

ShardTensor clone(const ShardTensor& x) {
  const OperatorCall call("clone", x);
  return copy_as(x, x.spec(), x.dtype());
}

ShardTensor astype(const ShardTensor& x, DType dtype) {
  const OperatorCall call("astype", x);
  return copy_as(x, dtype == x.dtype() ? x.spec() : resolved_spec(x), dtype);
}

ShardTensor real(const ShardTensor& x, const ShardTensor& out) {
  const OperatorCall call("real", x);
  return stored(call.in_place_of_view(clone(is_complex(x.dtype()) ? component(x, false) : x)), out);
}

ShardTensor imag(const ShardTensor& x, const ShardTensor& out) {
  const OperatorCall call("imag", x);
  return is_complex(x.dtype()) ? stored(call.in_place_of_view(clone(component(x, true))), out)
                               : where(false, x, false, out);
}

ShardTensor conj(const ShardTensor& x, const ShardTensor& out) {
  const OperatorCall call("conj", x);
  if (!is_complex(x.dtype())) return stored(clone(x), out);
  return ElementwiseOperator{.name = "conj",
                             .function = Function::kConj,
                             .derivative = [](const GradArgs& p) { return conj(p.g); },
                             .is_linear = true}(x, out);
}

ShardTensor abs(const ShardTensor& x, const ShardTensor& out) {
  const OperatorCall call("abs", x);
  if (x.dtype() == DType::kBool) return stored(clone(x), out);
  if (!is_complex(x.dtype()))
    return ElementwiseOperator{.name = "abs",
                               .function = Function::kAbs,
                               .saves = {kSaveA},
                               .derivative = [](const GradArgs& p) { return p.g * sign(p.a); }}(
        x, out);
  const ShardTensor value = reduced_if_partial(x);
  return hypot(component(value, false), component(value, true), out);
}

ShardTensor angle(const ShardTensor& x, const ShardTensor& out) {
  const OperatorCall call("angle", x);
  if (!is_complex(x.dtype())) return atan2(0, x, out);
  const ShardTensor value = reduced_if_partial(x);
  return atan2(component(value, true), component(value, false), out);
}

ShardTensor complex(const Operand& real, const Operand& imag, const ShardTensor& out) {
  const std::vector<ShardTensor> parts = on_one_mesh("complex", Operands{real, imag});
  const OperatorCall call("complex", parts);
  if (is_complex(result_type(parts))) throw_invalid_argument("its parts have to be real");
  return stored(dispatch(MakeComplex(), parts), out);
}

}  // namespace shardtensor
