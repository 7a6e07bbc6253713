#include "shardtensor/ops/attention/layouts.h"

#include <algorithm>

#include "shardtensor/core/align.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/planner/sharding/solver.h"

namespace shardtensor::internal {
namespace {

// Queries are cut as they were, and also along the axes that shard only the keys.
ShardSpec staying_query_spec(const ShardTensor& query, const std::vector<Placement>& of_keys,
                             int64_t group) {
  const int count = query.ndim() - 2;
  SpecBuilder builder(resolved_spec(query));
  for (size_t axis = 0; axis < builder.placements.size(); ++axis) {
    if (!builder.placements[axis].is_replicate() || !of_keys[axis].is_shard()) continue;
    builder.placements[axis] = of_keys[axis];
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
ShardSpec ring_key_spec(const ShardSpec& queries, const ShardSpec& keys, const ShardSpec& values,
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

// Keys are cut as they were, and also along the axes that shard only the result's batch or heads.
ShardSpec staying_key_spec(const ShardSpec& keys, const ShardSpec& result, int64_t group) {
  const int count = keys.shape().size() - 2;
  SpecBuilder builder(keys);
  builder.unshard(count + 1, Shard(count));
  for (size_t axis = 0; axis < builder.placements.size(); ++axis) {
    const Placement wanted = result.placements()[axis];
    if (!builder.placements[axis].is_replicate() || !wanted.is_shard() || wanted.dim() == count)
      continue;
    builder.placements[axis] = wanted;
    if (builder.mesh.shape()[static_cast<int>(axis)] > 1) builder.lengths[wanted.dim()].clear();
  }
  const ShardSpec by_default = builder.spec();
  for (int dim = 0; dim < count; ++dim) {
    if (!builder.lengths[dim].empty() ||
        cutting_axes(by_default.layout(), dim) != cutting_axes(result.layout(), dim))
      continue;
    builder.lengths[dim] = result.layout().piece_lengths(dim);
    for (int64_t& length : builder.lengths[dim]) length /= dim == count - 1 ? group : 1;
  }
  return builder.spec();
}

// Queries go to every rank that has keys of their batch and heads.
ShardSpec moving_query_spec(const ShardSpec& keys, const ShardSpec& result, int64_t group) {
  const int count = keys.shape().size() - 2;
  SpecBuilder builder(keys);
  builder.unshard(count, Replicate());
  for (size_t axis = 0; axis < builder.placements.size(); ++axis) {
    if (keys.placements()[axis].is_replicate() && result.placements()[axis] == Shard(count))
      builder.placements[axis] = Shard(count);
  }
  if (count > 0) {
    for (int64_t& length : builder.lengths[count - 1]) length *= group;
    builder.shape[count - 1] *= group;
  }
  ShardSpec spec = builder.resize(count, result.shape()[count]).spec();
  if (cutting_axes(spec.layout(), count) != cutting_axes(result.layout(), count)) return spec;
  return builder.resize(count, result.shape()[count], result.layout().piece_lengths(count)).spec();
}

// A rank needs the mask's rows for its queries. It needs all of each row only in a ring.
AttentionLayouts completed_layouts(Inputs in, const ShardSpec& queries, const ShardSpec& keys,
                                   const ShardSpec& result) {
  const int last = in[0].ndim() - 1;
  const int64_t width = in[2].shape()[last];
  AttentionLayouts layouts = {queries, keys, spec_of_width(keys, width), std::nullopt,
                              spec_of_width(result, width)};
  if (!in[3].defined()) return layouts;
  SpecBuilder scores(queries);
  scores.resize(last, keys.shape()[last - 1]);
  for (const int axis : cutting_axes(keys.layout(), last - 1)) {
    if (!scores.placements[axis].is_replicate()) continue;
    scores.placements[axis] = Shard(last);
    scores.lengths[last] = keys.layout().piece_lengths(last - 1);
  }
  layouts.mask = spec_for(in[3].shape(), scores.spec());
  return layouts;
}

double mean_shard_elements(const ShardSpec& spec) {
  double elements = 1;
  for (int dim = 0; dim < spec.shape().size(); ++dim) {
    elements *=
        static_cast<double>(spec.shape()[dim]) / static_cast<double>(spec.layout().pieces(dim));
  }
  return elements;
}

// Estimates how many elements a rank receives. A move counts as the whole of the new shard, so the
// queries are gathered only if that clearly sends less than a ring, which takes less memory.
double attention_traffic(Inputs in, const AttentionLayouts& layouts, int64_t seen_keys) {
  const auto moved = [](const ShardSpec& from, const ShardSpec& to) {
    return from == to || lies_within(from.layout(), to.layout()) ? 0 : mean_shard_elements(to);
  };
  const int count = in[0].ndim() - 2;
  double total = moved(in[0].spec(), layouts.queries) + moved(in[1].spec(), layouts.keys) +
                 moved(in[2].spec(), layouts.values);
  if (layouts.mask) total += moved(in[3].spec(), *layouts.mask);
  const int64_t width = layouts.result.shape()[count + 1];
  const std::vector<int> axes = cutting_axes(layouts.keys.layout(), count);
  if (axes.empty()) return total + moved(spec_of_width(layouts.queries, width), layouts.result);
  if (layouts.queries.placements()[axes[0]].is_replicate()) {
    // Each row of a softmax has a maximum and a total too. An all-reduce moves the terms twice.
    const double rounds = layouts.result.placements()[axes[0]].is_replicate() ? 2 : 1;
    return total + rounds * mean_shard_elements(spec_of_width(layouts.queries, width + 2));
  }
  const auto pieces = static_cast<double>(layouts.keys.layout().pieces(count));
  const double seen = static_cast<double>(seen_keys) /
                      static_cast<double>(std::max<int64_t>(in[1].shape()[count], 1));
  return total + std::min(pieces - 1, seen * pieces) *
                     (mean_shard_elements(layouts.keys) + mean_shard_elements(layouts.values));
}

}  // namespace

AttentionLayouts choose_attention_layouts(Inputs in, int64_t group, int64_t seen_keys) {
  const ShardSpec given_keys = resolved_spec(in[1]);
  const ShardSpec queries = staying_query_spec(in[0], given_keys.placements(), group);
  AttentionLayouts ring = completed_layouts(
      in, queries, ring_key_spec(queries, given_keys, resolved_spec(in[2]), group), queries);
  const double ring_traffic = attention_traffic(in, ring, seen_keys);
  if (ring_traffic == 0) return ring;

  // Queries that were replicated give a replicated result.
  std::vector<Placement> but_tokens = given_keys.placements();
  std::ranges::replace(but_tokens, Shard(in[0].ndim() - 2), Replicate());
  const ShardSpec result = staying_query_spec(in[0], but_tokens, group);
  const ShardSpec keys = staying_key_spec(given_keys, result, group);
  AttentionLayouts merging =
      completed_layouts(in, moving_query_spec(keys, result, group), keys, result);
  if (attention_traffic(in, merging, seen_keys) < ring_traffic) return merging;
  return ring;
}

ShardSpec spec_of_width(const ShardSpec& spec, int64_t width) {
  const int last = spec.shape().size() - 1;
  return spec.shape()[last] == width ? spec : SpecBuilder(spec).resize(last, width).spec();
}

}  // namespace shardtensor::internal
