#pragma once

#include <optional>

#include "shardtensor/core/primitive.h"

namespace shardtensor::internal {

/// Holds the specs under which attention runs. The width, and groups of heads, are whole.
///
/// If an axis cuts the keys' tokens, there are two cases. Either it cuts the queries' tokens too,
/// and the ranks along it form a ring. Or it replicates the queries, and those ranks each compute a
/// softmax over their own keys, which they then merge.
struct AttentionLayouts {
  ShardSpec queries;
  ShardSpec keys;
  ShardSpec values;
  std::optional<ShardSpec> mask;
  /// This is the spec that the caller gets.
  ShardSpec result;
};

/// Leaves either the queries or the keys where they are, whichever sends less. The inputs are the
/// queries, keys, values and perhaps a mask, with equally many dimensions and with their batches
/// broadcast. `group` query heads share a key head, and no query sees a key beyond the first
/// `seen_keys`.
AttentionLayouts choose_attention_layouts(Inputs in, int64_t group, int64_t seen_keys);

/// Returns `spec` with another last extent. No axis may cut that dimension.
ShardSpec spec_of_width(const ShardSpec& spec, int64_t width);

}  // namespace shardtensor::internal
