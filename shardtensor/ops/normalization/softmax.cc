#include "shardtensor/core/align.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/lazy_evaluator.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/kernels/elementwise.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/reduce/reduction.h"
#include "shardtensor/ops/reductions.h"

namespace shardtensor {

using namespace internal;
using enum Function;

namespace {

// Holds the exponentials of a tensor. The maximum is subtracted first, if it is finite, so that
// they cannot overflow.
struct Exponentials {
  // With `keeps`, the exponentials are left in `values`.
  Exponentials(const ShardTensor& x, const Reduction& reduction, bool keeps)
      : dtype(real_result_type({&x, 1})), working(at_least_single(dtype)) {
    part = reshard_if_needed(x, reduction.spec()).local();
    shift = reduction.across(ReduceOp::kMax, reduction.own(ReduceOp::kMax, part), x.dtype())
                .astype(working);
    apply(kWhere, working, shift, {applied(kIsFinite, working, {shift}), shift, 0});
    if (keeps) values = allocate(operation(), reduction.spec(), working).local();
    const Tensor own = reduction.own(ReduceOp::kSum, working, part, [&](const Box& slab) {
      Tensor terms = keeps ? values.slice(slab) : Tensor::empty(slab.shape, working, part.device());
      apply(kSubtract, working, terms, {part.slice(slab), slice_broadcast(shift, slab)});
      apply(kExp, working, terms, {terms});
      return terms;
    });
    total = reduction.across(ReduceOp::kSum, own, x.dtype());
  }

  Tensor log_total() const { return applied(kLog, DType::kFloat64, {total}); }

  DType dtype;
  DType working;
  Tensor part;
  Tensor shift;
  Tensor values;
  Tensor total;
};

// This is the deferred form of `Exponentials`.
struct DeferredExponentials {
  DeferredExponentials(const ShardTensor& x, const Reduction& reduction, LazyEvaluator& evaluator)
      : working(at_least_single(real_result_type({&x, 1}))) {
    ExpressionGraph& graph = evaluator.graph();
    const ExpressionId terms = evaluator.read(x);
    const ExpressionId most =
        graph.cast(reduction.defer_across(graph, ReduceOp::kMax, terms), working);
    if (most == kRefused) return;
    const ExpressionId zero = graph.number(0, ShardSpec(graph.spec_of(most)));
    shift = graph.apply(kWhere, working, {graph.apply(kIsFinite, working, {most}), most, zero});
    shifted = graph.apply(kSubtract, working, {terms, graph.broadcast(shift, x.spec())});
    values = graph.apply(kExp, working, {shifted});
    total = reduction.defer_across(graph, ReduceOp::kSum, values);
  }

  DType working;
  ExpressionId shift = kRefused;
  ExpressionId shifted = kRefused;
  ExpressionId values = kRefused;
  ExpressionId total = kRefused;
};

class LogSumExp final : public Primitive {
 public:
  explicit LogSumExp(Reduction reduction) : reduction_(std::move(reduction)) {}

  uint64_t hash() const override { return hash_of("LogSumExp", reduction_); }

  Tensors evaluate(Inputs inputs) const override {
    const Exponentials powers(inputs[0], reduction_, /*keeps=*/false);
    return {
        reduction_.result(applied(kAdd, kWide, {powers.log_total(), powers.shift}), powers.dtype)};
  }

  Tensors defer(Inputs inputs, LazyEvaluator& evaluator) const override {
    ExpressionGraph& graph = evaluator.graph();
    const DeferredExponentials powers(inputs[0], reduction_, evaluator);
    const ExpressionId log_total = graph.apply(kLog, kWide, {powers.total});
    return {reduction_.defer_result(evaluator, graph.apply(kAdd, kWide, {log_total, powers.shift}),
                                    real_result_type(inputs))};
  }

  bool saves_input(int /*input*/, WantedInputs /*wanted*/) const override { return true; }

  Tensors vjp(const BackwardContext& context) const override {
    const ShardTensor& x = context.inputs[0];
    return {
        fused_if_large(x, [&] { return weights_of(x) * reduction_.repeated(context.gradient()); })};
  }
  Tensors jvp(const ForwardContext& context) const override {
    return {reduction_.sum_of(weights_of(context.inputs[0]) * context.tangent())};
  }

 private:
  ShardTensor weights_of(const ShardTensor& x) const {
    return softmax(converted_to(x, at_least_single(x.dtype())), reduction_.dims());
  }

  Reduction reduction_;
};

// This primitive computes a softmax or its logarithm. For 16-bit floats the result is float32,
// since the difference in its gradient would magnify their rounding.
class Softmax final : public Primitive {
 public:
  Softmax(Reduction reduction, bool is_log) : reduction_(std::move(reduction)), is_log_(is_log) {}

  uint64_t hash() const override { return hash_of("Softmax", reduction_, is_log_); }

  Tensors evaluate(Inputs inputs) const override {
    const Exponentials powers(inputs[0], reduction_, /*keeps=*/!is_log_);
    const DType working = powers.working;
    if (!is_log_) {
      apply(kDivide, working, powers.values, {powers.values, powers.total.astype(working)});
      return {wrap(reduction_.spec(), powers.values)};
    }
    return {from_part(reduction_.spec(), working, [&] {
      Tensor values = applied(kSubtract, working, {powers.part, powers.shift});
      apply(kSubtract, working, values, {values, powers.log_total().astype(working)});
      return values;
    })};
  }

  Tensors defer(Inputs inputs, LazyEvaluator& evaluator) const override {
    ExpressionGraph& graph = evaluator.graph();
    const DeferredExponentials powers(inputs[0], reduction_, evaluator);
    const ExpressionId total = is_log_ ? graph.apply(kLog, kWide, {powers.total}) : powers.total;
    const ExpressionId of_row =
        graph.broadcast(graph.cast(total, powers.working), reduction_.spec());
    return {evaluator.result(is_log_
                                 ? graph.apply(kSubtract, powers.working, {powers.shifted, of_row})
                                 : graph.apply(kDivide, powers.working, {powers.values, of_row}))};
  }

  bool saves_outputs(WantedInputs /*wanted*/) const override { return true; }

  Tensors vjp(const BackwardContext& context) const override {
    const ShardTensor& y = context.outputs[0];
    return {fused_if_large(y, [&] {
      if (is_log_) return context.gradient() - exp(y) * total_of(context.gradient());
      const ShardTensor weighted = context.gradient() * y;
      return weighted - y * total_of(weighted);
    })};
  }

  Tensors jvp(const ForwardContext& context) const override {
    const ShardTensor weights = is_log_ ? exp(context.outputs[0]) : context.outputs[0];
    const ShardTensor centered = context.tangent() - total_of(weights * context.tangent());
    return {is_log_ ? centered : weights * centered};
  }

 private:
  ShardTensor total_of(const ShardTensor& x) const {
    return reduction_.repeated(reduction_.sum_of(x));
  }

  Reduction reduction_;
  bool is_log_;
};

ShardTensor run_softmax(const char* name, const ShardTensor& x, const Dims& dims, bool is_log) {
  const OperatorCall call(name, x);
  const Softmax primitive(Reduction(resolved_spec(x), dims, /*keepdims=*/true), is_log);
  const DType dtype = real_result_type({&x, 1});
  return converted_to(dispatch(primitive, x), dtype);
}

}  // namespace

ShardTensor logsumexp(const ShardTensor& x, const Dims& dims, const ReduceOptions& options) {
  const OperatorCall call("logsumexp", x);
  return dispatch(LogSumExp(Reduction(resolved_spec(x), dims, options.keepdims)), x);
}

ShardTensor softmax(const ShardTensor& x, const Dims& dims) {
  return run_softmax("softmax", x, dims, /*is_log=*/false);
}

ShardTensor log_softmax(const ShardTensor& x, const Dims& dims) {
  return run_softmax("log_softmax", x, dims, /*is_log=*/true);
}

}  // namespace shardtensor
