#include "shardtensor/nn/multihead_attention.h"

#include <algorithm>
#include <cmath>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/attention.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/reductions.h"
#include "shardtensor/ops/shapes.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::nn {

using namespace internal;

namespace {

// Checks the tokens and, for the sake of a gradient, sets to 0 the queries that see no key or the
// keys that no query sees. Attention ignores those, but a NaN among them would reach the gradient
// of their projection's weight. A mask that does not fit is left for attention to refuse.
ShardTensor tokens_for(const ShardTensor& tokens, const ShardTensor& mask, bool are_queries) {
  if (tokens.ndim() < 2)
    fail_argument("MultiheadAttention: got %s; pass [batch..., tokens, width]", to_string(tokens));
  if (!mask.defined() || (!thread_context.is_recording && thread_context.tangent_level == nullptr))
    return tokens;
  ShardTensor sees = to_mesh(mask.detach(), tokens.mesh());
  if (sees.dtype() != DType::kBool) sees = sees != -HUGE_VAL;
  while (sees.ndim() <= tokens.ndim()) sees = unsqueeze(sees, 0);
  const ShardTensor counts = unsqueeze(any(sees, {-3, are_queries ? -1 : -2}), -1);
  return broadcasts_to(counts.shape(), tokens.shape()) ? where(counts, tokens, 0) : tokens;
}

}  // namespace

MultiheadAttention::MultiheadAttention(const DeviceMesh& mesh, int64_t width, int64_t heads,
                                       const MultiheadAttentionOptions& options)
    : head_width_(heads > 0 ? width / heads : 0), is_causal_(options.is_causal) {
  const int64_t key_heads = options.key_heads.value_or(heads);
  if (std::min({width, heads, key_heads}) < 1 || width % heads != 0 || heads % key_heads != 0) {
    fail_argument(
        "MultiheadAttention: got a width of %d, %d heads and %d key heads; each has to be a "
        "positive multiple of the next",
        width, heads, key_heads);
  }
  const LayerOptions layer = {options.bias, options.dtype};
  register_module("query", Linear(mesh, width, width, layer));
  for (const char* name : {"key", "value"})
    register_module(
        name, Linear(mesh, options.key_width.value_or(width), key_heads * head_width_, layer));
  register_module("output", Linear(mesh, width, width, layer));
}

Value MultiheadAttention::call(const Arguments& arguments) {
  const int64_t count = std::ssize(arguments.positional);
  if (count < 1 || count > 3)
    fail_argument("MultiheadAttention: got %d positional arguments; pass 1 to 3 tensors", count);
  for (const auto& [name, value] : arguments.named) {
    if (name != "mask")
      fail_argument("MultiheadAttention: got the argument \"%s\"; the only named one is \"mask\"",
                    name);
  }
  ShardTensor mask;
  if (!arguments.named.empty() && arguments["mask"].kind() != Value::Kind::kNone)
    mask = arguments["mask"].tensor();
  std::vector<ShardTensor> by_head;
  ShardTensor tokens;
  for (int64_t input = 0; input < 3; ++input) {
    // Unless they are given, the values are the keys.
    if (input < 2 || count == 3)
      tokens = tokens_for(arguments[std::min(input, count - 1)].tensor(), mask, input == 0);
    const int last = tokens.ndim() - 1;
    const ShardTensor made = (*children()[input].second)(tokens);
    const Shape shape = with_dim(with_extent(made.shape(), last, head_width_), last,
                                 made.shape()[last] / head_width_);
    by_head.push_back(transpose(reshape(made, shape), -2, -3));
  }
  AttentionOptions options = {.is_causal = is_causal_};
  if (mask.defined()) {
    // Without a dimension for the heads, the mask's batch would be taken for them.
    if (mask.ndim() > 2 && mask.ndim() != by_head[0].ndim())
      fail_argument(
          "MultiheadAttention: the mask is %s; pass [queries, keys], or [batch..., heads or 1, "
          "queries, keys]",
          to_string(mask));
    options.mask = to_mesh(mask, by_head[0].mesh());
  }
  const ShardTensor mixed =
      scaled_dot_product_attention(by_head[0], by_head[1], by_head[2], options);
  return (*children()[3].second)(flatten(transpose(mixed, -2, -3), -2));
}

}  // namespace shardtensor::nn
