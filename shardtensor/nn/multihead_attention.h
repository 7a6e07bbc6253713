#pragma once

#include <optional>

#include "shardtensor/nn/layers.h"

namespace shardtensor::nn {

struct MultiheadAttentionOptions {
  bool bias = true;
  DType dtype = DType::kFloat32;
  bool is_causal = false;
  /// With fewer key heads, consecutive heads share their keys and values. By default there are as
  /// many as heads.
  std::optional<int64_t> key_heads = {};
  /// This is the width of the tokens that keys and values are made from. By default it is that of
  /// the queries.
  std::optional<int64_t> key_width = {};
};

/// This layer runs `scaled_dot_product_attention` between the `Linear` children "query", "key",
/// "value" and "output".
///
/// Its positional arguments are the query, the key and the value, each [batch..., tokens, width].
/// One that is left out is the one before it. The named argument "mask" is that operator's, so a
/// true entry is a key that may be seen. It is [queries, keys] or [batch..., heads, queries, keys].
class MultiheadAttention : public Module {
 public:
  MultiheadAttention(const DeviceMesh& mesh, int64_t width, int64_t heads,
                     const MultiheadAttentionOptions& options = {});

  /// Returns the width of one head.
  int64_t head_width() const { return head_width_; }

 protected:
  Value call(const Arguments& arguments) override;

 private:
  int64_t head_width_;
  bool is_causal_;
};

}  // namespace shardtensor::nn
