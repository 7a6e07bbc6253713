// These cases time the operators of neural networks on one rank. peers.py has the same list.

#include "tools/bench/models/measuring.h"

namespace shardtensor::tools {
namespace {

using Unary = std::function<ShardTensor(const ShardTensor&)>;
using Binary = std::function<ShardTensor(const ShardTensor&, const ShardTensor&)>;

constexpr DType kSingle = DType::kFloat32;
constexpr DType kBrain = DType::kBFloat16;

BenchCase forward_case(const std::string& name, const Shape& shape, DType dtype, const Unary& fn) {
  return {"one thread: " + name, [=](const DeviceMesh& mesh, int rounds) {
            const ShardTensor x = scrambled(mesh, shape, 1, dtype);
            return measure(mesh, rounds, [&] { return fn(x); });
          }};
}

// `second` makes the second operand from the mesh of the first.
BenchCase pair_case(const std::string& name, const Shape& shape, DType dtype, const Unary& second,
                    const Binary& fn) {
  return {"one thread: " + name, [=](const DeviceMesh& mesh, int rounds) {
            const ShardTensor x = scrambled(mesh, shape, 1, dtype);
            const ShardTensor y = second(x);
            return measure(mesh, rounds, [&] { return fn(x, y); });
          }};
}

BenchCase gradient_case(const std::string& name, const Shape& shape, const Unary& second,
                        const Binary& fn) {
  return {"one thread: " + name, [=](const DeviceMesh& mesh, int rounds) {
            const ShardTensor x = scrambled(mesh, shape, 1).set_requires_grad();
            const ShardTensor y = second(x);
            const ShardTensor gradient = scrambled(mesh, fn(x, y).shape(), 3);
            return measure(mesh, rounds, [&] {
              x.clear_grad();
              fn(x, y).backward(gradient);
              return x.grad();
            });
          }};
}

Unary values_of_shape(const Shape& shape) {
  return [=](const ShardTensor& x) { return scrambled(x.mesh(), shape, 2, x.dtype()); };
}

Unary indices_below(int64_t bound, int64_t count) {
  return [=](const ShardTensor& x) { return scrambled_indices(x.mesh(), {count}, bound); };
}

std::vector<BenchCase> operator_cases() {
  using X = const ShardTensor&;
  const Shape tokens = {1024, 768};
  const Shape logits = {256, 50257};
  const Unary row = values_of_shape({768});
  const Unary leaf_row = [=](X x) { return row(x).set_requires_grad(); };
  const Binary product = [](X x, X weight) { return linear(x, weight); };
  const Binary norm = [](X x, X y) { return layer_norm(x, {768}, {.weight = y, .bias = y}); };
  return {pair_case("bfloat16 linear, 1x768 by 3072x768", {1, 768}, kBrain,
                    values_of_shape({3072, 768}), product),
          pair_case("bfloat16 linear, 256x768 by 3072x768", {256, 768}, kBrain,
                    values_of_shape({3072, 768}), product),
          forward_case("cast to bfloat16", tokens, kSingle, [](X x) { return astype(x, kBrain); }),
          pair_case("bfloat16 add", tokens, kBrain, values_of_shape(tokens),
                    [](X x, X y) { return x + y; }),
          forward_case("bfloat16 gelu", tokens, kBrain, [](X x) { return gelu(x); }),
          pair_case("bfloat16 layer_norm", tokens, kBrain, row, norm),
          forward_case("pow(x, 3)", tokens, kSingle, [](X x) { return pow(x, 3); }),
          pair_case(
              "pow(x, -0.5)", tokens, kSingle, [](X x) { return x + 3; },
              [](X /*x*/, X y) { return pow(y, -0.5); }),
          forward_case("erf", tokens, kSingle, [](X x) { return erf(x); }),
          forward_case("clip", tokens, kSingle, [](X x) { return clip(x, -1, 1); }),
          forward_case("normal", tokens, kSingle,
                       [](X x) { return normal(x.spec(), {.dtype = kSingle}); }),
          forward_case("argmax, 256x50257", logits, kSingle, [](X x) { return argmax(x, 1); }),
          pair_case("index_select, a million rows of 3", {100000, 3}, kSingle,
                    indices_below(100000, 1000000),
                    [](X x, X index) { return index_select(x, 0, index); }),
          gradient_case("cross_entropy and gradient, 256x50257", logits, indices_below(50257, 256),
                        [](X x, X labels) { return nn::cross_entropy(x, labels); }),
          gradient_case("softmax and gradient", tokens, row, [](X x, X) { return softmax(x, 1); }),
          gradient_case("silu and gradient", tokens, row, [](X x, X) { return silu(x); }),
          gradient_case("layer_norm and gradients", tokens, leaf_row, norm)};
}

const RegisteredCases kOperatorCases(operator_cases());

}  // namespace
}  // namespace shardtensor::tools
