#include "shardtensor/ops/attention.h"

#include <algorithm>
#include <cmath>

#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/kernels/attention.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/attention/composed.h"
#include "shardtensor/ops/attention/ring_schedule.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/indexing.h"
#include "shardtensor/ops/ranges.h"
#include "shardtensor/ops/shapes.h"
#include "shardtensor/planner/routes/runs.h"
#include "shardtensor/planner/sharding/solver.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor {

using namespace internal;

namespace {

// The inputs of this primitive are the queries, keys, values and perhaps a mask, under the specs
// that the ring needs. Beside the result it returns each query's largest score and the sum of its
// exponentials.
class RingAttention final : public Primitive {
 public:
  // `group` is the number of query heads that share a key head.
  RingAttention(int64_t group, double scale, bool is_causal)
      : group_(group), scale_(scale), is_causal_(is_causal) {}

  uint64_t hash() const override { return hash_of("RingAttention", scale_, is_causal_); }

  Tensors evaluate(Inputs in) const override {
    const int last = in[0].ndim() - 1;
    const auto spec_with = [&](int64_t width) {
      return SpecBuilder(in[0].spec()).resize(last, width).spec();
    };
    const ShardTensor result = allocate(operation(), spec_with(in[2].shape()[last]), in[0].dtype());
    const RunningSoftmax softmax = RunningSoftmax::into(result.local());
    for_each_attention_block(in, {{}, in[1].local(), in[2].local()}, [&](const HeadBlock& head) {
      attend(head.attention_block(), head.of(softmax));
    });
    softmax.finish();
    const auto by_query = [&](const Tensor& part) {
      return from_part(spec_with(1), part.dtype(), [&] { return part; });
    };
    return {result, by_query(softmax.row_max), by_query(softmax.totals)};
  }

  bool saves_input(int /*input*/, WantedInputs /*wanted*/) const override { return true; }
  bool saves_outputs(WantedInputs /*wanted*/) const override { return true; }
  int residual_count() const override { return 2; }

  Tensors vjp(const BackwardContext& context) const override {
    if (!context.is_differentiated)
      return run_gradient_kernels(context, [&] { return fused_gradients(context); });
    Tensors gradients = composed(context.inputs).vjp(context.gradient(), context.wanted);
    for (const int input : {1, 2}) {
      if (group_ == 1 || !context.wants(input)) continue;
      const ShardTensor& shared = context.inputs[input];
      gradients[input] =
          index_add(zeros(shared.spec(), shared.dtype()), -3, key_heads(shared), gradients[input]);
    }
    return gradients;
  }

  Tensors jvp(const ForwardContext& context) const override {
    const Inputs given = context.tangents;
    return {composed(context.inputs)
                .jvp(std::array{given[0], per_query_head(given[1]), per_query_head(given[2]),
                                given[3]})};
  }

 private:
  // Returns the head of the `keys` that each query head uses.
  ShardTensor key_heads(const ShardTensor& keys) const {
    const int64_t heads = keys.shape()[keys.ndim() - 3] * group_;
    return floor_divide(arange(replicated_spec(keys.mesh(), {heads})), group_);
  }

  ShardTensor per_query_head(const ShardTensor& keys) const {
    return group_ == 1 || !keys.defined() ? keys : index_select(keys, -3, key_heads(keys));
  }

  ComposedAttention composed(Inputs in) const {
    return {in[0], per_query_head(in[1]), per_query_head(in[2]), in[3], scale_, is_causal_};
  }

  Tensors fused_gradients(const BackwardContext& context) const {
    const Inputs in = context.inputs;
    const Inputs out = context.outputs;
    const RunningSoftmax softmax = {out[1].local(), out[2].local(), out[0].local()};
    const Tensor gradient = reshard_if_needed(context.gradient(), out[0].spec()).local();
    Tensors results(in.size());
    std::array<Tensor, 4> sums;
    for (int input = 0; input < 4; ++input) {
      // Keys and values travel together.
      if (input == 1 || input == 2 ? !context.wants(1) && !context.wants(2) : !context.wants(input))
        continue;
      results[input] = allocate(operation(), summed_over(in[input].spec(), in[0].spec()),
                                input == 3 ? DType::kFloat64 : in[input].dtype());
      sums[input] = results[input].local();
      sums[input].fill(0);
    }
    for_each_attention_block(
        in, {{}, in[1].local(), in[2].local(), sums[1], sums[2]}, [&](const HeadBlock& head) {
          attend_backward(head.attention_block(), head.of(softmax), head.of(gradient),
                          {head.of(sums[0]), head.block.key_gradient, head.block.value_gradient,
                           head.of_mask(sums[3])});
        });
    return results;
  }

  // Pairs a block of keys with one query head from each group that shares them.
  struct HeadBlock {
    // Returns the slice for this block of a tensor that has a row for each of this rank's queries,
    // or broadcasts to that.
    Tensor of(Tensor tensor) const {
      const int heads = block.box.shape.size() - 2;
      for (int dim = 0; tensor.defined() && dim <= heads; ++dim) {
        const int64_t step = dim == heads ? attention.group_ : 1;
        const auto [begin, end] = range_of(block.box, dim);
        if (tensor.shape()[dim] != 1)
          tensor = tensor.slice(dim, begin * step + (dim == heads ? member : 0), end * step, step);
      }
      return tensor;
    }

    RunningSoftmax of(const RunningSoftmax& all) const {
      return {of(all.row_max), of(all.totals), of(all.sums)};
    }

    Tensor of_mask(const Tensor& mask) const {
      if (!mask.defined() || mask.shape()[mask.ndim() - 1] == 1) return of(mask);
      return of(mask).slice(-1, keys().begin, keys().end);
    }

    Range keys() const { return range_of(block.box, block.box.shape.size() - 1); }

    AttentionBlock attention_block() const {
      const int64_t first_query = in[0].local_box().offset[in[0].ndim() - 2];
      return {of(in[0].local()),
              block.keys,
              block.values,
              in[3].defined() ? of_mask(in[3].local()) : Tensor(),
              attention.scale_,
              attention.is_causal_ ? std::optional(first_query - keys().begin) : std::nullopt};
    }

    const RingAttention& attention;
    Inputs in;
    const RingAttentionSchedule::KeyBlock& block;
    int64_t member;
  };

  void for_each_attention_block(Inputs in, const RingAttentionSchedule::KeyBlock& own,
                                absl::FunctionRef<void(const HeadBlock&)> fn) const {
    RingAttentionSchedule(in[0].spec(), in[1].spec(), is_causal_)
        .visit(own, [&](const RingAttentionSchedule::KeyBlock& block) {
          for (int64_t member = 0; member < group_; ++member) fn({*this, in, block, member});
        });
  }

  int64_t group_;
  double scale_;
  bool is_causal_;
};

// Queries are cut as they were, and also along the axes that shard only the keys. The width, and
// groups of heads, stay whole.
ShardSpec query_spec(const ShardTensor& query, const ShardSpec& keys, int64_t group) {
  const int count = query.ndim() - 2;
  SpecBuilder builder(resolved_spec(query));
  for (size_t axis = 0; axis < builder.placements.size(); ++axis) {
    if (!builder.placements[axis].is_replicate() || !keys.placements()[axis].is_shard()) continue;
    builder.placements[axis] = keys.placements()[axis];
    if (builder.mesh.shape()[static_cast<int>(axis)] > 1)
      builder.lengths[builder.placements[axis].dim()].clear();
  }
  ShardSpec spec = builder.unshard(count + 1, Shard(count)).spec();
  const auto splits_a_group = [&](int64_t length) { return length % group != 0; };
  if (group <= 1 || std::ranges::none_of(spec.layout().piece_lengths(count - 1), splits_a_group))
    return spec;
  return builder.unshard(count - 1, Shard(count)).spec();
}

// Keys that an axis replicates stay so, and need no ring along it.
ShardSpec key_spec(const ShardSpec& queries, const ShardSpec& keys, const ShardSpec& values,
                   int64_t group) {
  const int count = keys.shape().size() - 2;
  SpecBuilder builder(queries);
  for (size_t axis = 0; axis < builder.placements.size(); ++axis) {
    if (builder.placements[axis] == Shard(count) && keys.placements()[axis].is_replicate() &&
        values.placements()[axis].is_replicate())
      builder.placements[axis] = Replicate();
  }
  if (count > 0) {
    for (int64_t& length : builder.lengths[count - 1]) length /= group;
    builder.shape[count - 1] /= group;
  }
  ShardSpec spec = builder.resize(count, keys.shape()[count]).spec();
  if (cutting_axes(spec.layout(), count) != cutting_axes(keys.layout(), count)) return spec;
  return builder.resize(count, keys.shape()[count], keys.layout().piece_lengths(count)).spec();
}

// Broadcasts the batch, and returns the number of query heads per key head.
int64_t match_shapes(std::array<ShardTensor, 4>& in) {
  const int count = in[0].ndim() - 2;
  if (count < 0 || in[1].ndim() != in[0].ndim() || in[2].ndim() != in[0].ndim())
    throw_invalid_argument(
        "the query, key and value have to have the same number of dimensions, at least 2");
  const Shape query = in[0].shape();
  const Shape key = in[1].shape();
  const Shape value = in[2].shape();
  if (query[count + 1] != key[count + 1])
    throw_invalid_argument("queries of width %d do not suit keys of width %d", query[count + 1],
                           key[count + 1]);
  if (key[count] != value[count])
    throw_invalid_argument("there are %d keys and %d values", key[count], value[count]);
  if (count == 0) return 1;
  const int heads = count - 1;
  const int64_t key_heads = key[heads] != 1 ? key[heads] : value[heads];
  const int64_t query_heads = query[heads] != 1 ? query[heads] : key_heads;
  if (value[heads] != key_heads && value[heads] != 1)
    throw_invalid_argument("there are %d key heads and %d value heads", key_heads, value[heads]);
  if (key_heads != query_heads &&
      (key_heads == 0 || query_heads == 0 || query_heads % key_heads != 0))
    throw_invalid_argument("%d query heads are not a multiple of %d key heads", query_heads,
                           key_heads);
  for (int input = 0; input < 3; ++input) {
    Shape shape = with_extent(in[input].shape(), heads, input == 0 ? query_heads : key_heads);
    for (int dim = 0; dim < heads; ++dim)
      shape[dim] = query[dim] != 1 ? query[dim] : key[dim] != 1 ? key[dim] : value[dim];
    if (!broadcasts_to(in[input].shape(), shape))
      throw_invalid_argument("the batches do not broadcast");
    if (shape != in[input].shape()) in[input] = broadcast_to(in[input], shape);
  }
  return key_heads == 0 ? 1 : query_heads / key_heads;
}

// A rank needs the rows of its queries, for all the keys.
ShardTensor placed_mask(ShardTensor mask, const ShardSpec& queries, int64_t keys) {
  const ShardSpec scores = SpecBuilder(queries).resize(queries.shape().size() - 1, keys).spec();
  if (mask.dtype() != DType::kBool && kind_of(mask.dtype()) != Kind::kFloat)
    throw_invalid_argument("the mask has to be of bools or floating-point");
  if (!broadcasts_to(mask.shape(), scores.shape()))
    throw_invalid_argument("the mask does not broadcast to the scores, of shape %s",
                           to_string(scores.shape()));
  while (mask.ndim() < scores.shape().size()) mask = unsqueeze(mask, 0);
  return reshard_if_needed(mask, spec_for(mask.shape(), scores));
}

}  // namespace

ShardTensor scaled_dot_product_attention(const Operand& query, const Operand& key,
                                         const Operand& value, const AttentionOptions& options) {
  constexpr const char* kName = "scaled_dot_product_attention";
  const SomeOperands operands(kName, {query, key, value}, {options.mask});
  const OperatorCall call(kName, operands.given);
  const DType dtype = real_result_type(std::span(operands.given).first(3));
  std::array<ShardTensor, 4> in = {operands[0], operands[1], operands[2], operands[3]};
  const int64_t group = match_shapes(in);
  const int last = in[0].ndim() - 1;
  const ShardSpec given_keys = resolved_spec(in[1]);
  const ShardSpec queries = query_spec(in[0], given_keys, group);
  const ShardSpec keys = key_spec(queries, given_keys, resolved_spec(in[2]), group);
  if (in[3].defined()) in[3] = placed_mask(in[3], queries, keys.shape()[last - 1]);
  const std::array specs = {queries, keys,
                            SpecBuilder(keys).resize(last, in[2].shape()[last]).spec()};
  for (int input = 0; input < 3; ++input)
    in[input] = converted_to(reshard_if_needed(in[input], specs[input]), at_least_single(dtype));
  const double scale =
      options.scale.value_or(1 / std::sqrt(static_cast<double>(keys.shape()[last])));
  return converted_to(dispatch(RingAttention(group, scale, options.is_causal), in), dtype);
}

}  // namespace shardtensor
