#pragma once

// Both attention operators are collective, and compute softmax(scale * query . key) . value.

#include <cstdint>
#include <optional>

#include "shardtensor/ops/operand.h"

namespace shardtensor {

struct AttentionOptions {
  /// The mask broadcasts to [batch..., heads, queries, keys]. Bools say which keys a query sees,
  /// and other values are added to the scores. A query that sees none gets zeros. What false or
  /// minus infinity hides has no effect on the result or the gradients, even if it is NaN.
  std::optional<Operand> mask = {};
  /// If this is set, query i sees only the keys up to i + `causal_offset`, in addition to what
  /// the mask says.
  bool is_causal = false;
  /// The default scale is 1 / sqrt(width).
  std::optional<double> scale = {};
  /// With a cache of keys, this is the number of keys that come before the first query. It may be
  /// negative. Unless it is 0, `is_causal` has to be set.
  int64_t causal_offset = 0;
};

/// `query` is [batch..., heads, queries, width], `key` is [batch..., key heads, keys, width], and
/// `value` is like `key`, with any width. The batch and the heads broadcast, and may be left out.
/// With fewer key heads, consecutive heads share one.
///
/// The result is cut as the queries are. No rank gathers the keys, or holds more than a block of
/// scores. Either the keys and values go round the ranks in blocks, or the queries go to the keys,
/// whichever sends less. Nothing is sent if only the batch and the heads are cut, alike in all.
ShardTensor scaled_dot_product_attention(const Operand& query, const Operand& key,
                                         const Operand& value,
                                         const AttentionOptions& options = {});

struct NeighborhoodOptions {
  /// The dilation has one entry for each spatial dimension, or one for all. The default is 1.
  Shape dilation = {};
  /// The default scale is 1 / sqrt(width).
  std::optional<double> scale = {};
};

/// As in NATTEN, the query, key and value are [batch, 1 to 3 dimensions of space, heads, width],
/// and each query sees `kernel` keys around it along each dimension, or along all if it has one
/// entry. Windows shift at the ends so as to stay whole, and an even one has more keys before its
/// query than after. Ranks exchange only halos.
ShardTensor neighborhood_attention(const Operand& query, const Operand& key, const Operand& value,
                                   const Shape& kernel, const NeighborhoodOptions& options = {});

}  // namespace shardtensor
