// This file draws writes in place, reductions, and operators that are never fused.

#include <algorithm>

#include "tests/shardtensor/compile/program_builder.h"

namespace shardtensor::test::programs {

void ProgramBuilder::add_write(int x) {
  if (random_.chance(25)) {
    x = static_cast<int>(pick_below(std::ssize(program_.inputs)));
  } else if (random_.chance(options_.is_differentiable ? 50 : 15)) {
    x = emit("clone($)", {{x}}, [](In in) { return clone(tensor_at(in)); });
  }
  int target = x;
  for (int cuts = random_.pick<int>({0, 0, 1, 1, 1, 2}); cuts > 0; --cuts)
    target = random_slice(target);

  Argument source;
  if (random_.chance(35)) {
    // The source overlaps the target, or is computed from a tensor that does.
    const int kind = random_.between(0, 3);
    const int whole = kind == 0 ? rolled(x, pick_dims(x)) : kind == 1 ? scaled(x, 0.7) : x;
    source = {fitted(whole, shape_of(target))};
  } else {
    source = pick_partner(target, /*may_be_larger=*/false);
  }
  if (needs_care({{target}, source})) {
    require(magnitude(x) <= 4 * kLargestOperand && tolerance(x) < kHalfTolerance);
    if (source.index >= 0) source.index = bounded(source.index);
  }

  const int kind = random_.between(0, 9);
  const std::vector<Argument> arguments = {{target}, source};
  if (kind < 4) {
    emit(
        "assign($, $)", arguments, [](In in) { return assign(tensor_at(in), in[1]); },
        Effect::kWrite);
  } else if (kind < 8) {
    emit("$ += $", arguments, [](In in) { return tensor_at(in) += in[1]; }, Effect::kWrite);
  } else if (kind == 8 || source.index < 0) {
    emit("$ *= $", arguments, [](In in) { return tensor_at(in) *= in[1]; }, Effect::kWrite);
  } else {
    emit(
        "out = $: sin($, out)", arguments,
        [](In in) { return sin(tensor_at(in, 1), tensor_at(in)); }, Effect::kWrite);
  }
}

int ProgramBuilder::summand(int x) { return is_inexact(dtype_at(x)) ? bounded(x) : x; }

void ProgramBuilder::add_reduction(int x) {
  const bool is_whole = shape_of(x).empty() || random_.chance(45);
  const std::vector<int> listed = is_whole ? std::vector<int>() : pick_dims(x);
  const Dims dims = is_whole ? Dims() : Dims(listed);
  const bool keeps = random_.chance(40);
  const std::string rest = (is_whole ? "" : ", " + text_of(listed)) + (keeps ? ", keepdims)" : ")");
  const int kind = random_.between(0, 6);
  int result = 0;
  if (kind < 2) {
    result = emit(
        "sum($" + rest, {{summand(x)}},
        [=](In in) { return sum(tensor_at(in), dims, {.keepdims = keeps}); }, Effect::kSum);
  } else if (kind < 4) {
    require(shape_of(x).numel() > 0);
    result = emit(
        "mean($" + rest, {{bounded(x)}},
        [=](In in) { return mean(tensor_at(in), dims, {.keepdims = keeps}); }, Effect::kSum);
  } else if (kind == 4) {
    const int other = fitted(pick_value(), shape_of(x));
    result = emit(
        "dot($, $" + rest, {{bounded(x)}, {bounded(other)}},
        [=](In in) { return dot(in[0], in[1], dims, {.keepdims = keeps}); }, Effect::kSum);
  } else {
    // Which of two zeros is the extreme depends on the order. Adding 0 makes them one.
    const bool has_zeros = is_inexact(dtype_at(x)) && any(values_[x].detach() == 0).item<bool>();
    result = emit((kind == 5 ? "min($" : "max($") + rest + (has_zeros ? " + 0" : ""),
                  prepared({{x}}, {kExactBits}), [=](In in) {
                    const ShardTensor extreme = kind == 5
                                                    ? min(tensor_at(in), dims, {.keepdims = keeps})
                                                    : max(tensor_at(in), dims, {.keepdims = keeps});
                    return has_zeros ? extreme + 0 : extreme;
                  });
  }
  if (tolerance(result) < kHalfTolerance && random_.chance(40))
    applied(random_.pick(kArithmetic), {x}, {result});
}

void ProgramBuilder::add_unfusable(int x) {
  const Shape shape = shape_of(x);
  const int dim = pick_dim(x);
  const int kind = random_.between(0, 2);
  if (kind == 0) {
    Shape reversed = shape;
    std::ranges::reverse(reversed);
    if (random_.chance(40)) reversed = {shape.numel()};
    emit("reshape($, " + to_string(reversed) + ")", {{x}},
         [=](In in) { return reshape(tensor_at(in), reversed); });
  } else if (kind == 1) {
    emit(
        "cumsum($, " + to_string(dim) + ")", {{summand(x)}},
        [=](In in) { return cumsum(tensor_at(in), dim); }, Effect::kSum);
  } else {
    require(shape.size() >= 2 && shape[shape.size() - 2] < 50);
    const int factor = summand(x);
    emit(
        "matmul($, transpose($, -1, -2))", {{factor}, {factor}},
        [](In in) { return matmul(tensor_at(in), transpose(tensor_at(in, 1), -1, -2)); },
        Effect::kSum);
  }
}

}  // namespace shardtensor::test::programs
