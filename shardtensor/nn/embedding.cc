#include "shardtensor/nn/embedding.h"

#include "shardtensor/base/util/fail.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/nn/parallel/parameter_layouts.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/indexing.h"
#include "shardtensor/ops/random.h"
#include "shardtensor/ops/shapes.h"

namespace shardtensor::nn {

using namespace internal;

Embedding::Embedding(const DeviceMesh& mesh, int64_t count, int64_t width,
                     const EmbeddingLayerOptions& options)
    : padding_index_(options.padding_index) {
  const Shape shape = {count, width};
  if (count < 1 || width < 1 || !is_inexact(options.dtype)) {
    fail_argument(
        "Embedding: its weight would be %s of shape %s; give sizes of at least 1, and a "
        "floating-point or complex dtype",
        to_string(options.dtype), to_string(shape));
  }
  check_shape("Embedding", shape);
  if (padding_index_ && (*padding_index_ < -count || *padding_index_ >= count)) {
    fail_argument("Embedding: the padding index %d is out of range; use one from %d to %d",
                  *padding_index_, -count, count - 1);
  }
  const ShardTensor table =
      normal(spec_for_new_parameter(replicated_spec(mesh, shape)), {.dtype = options.dtype});
  if (padding_index_) {
    const int64_t row = *padding_index_ < 0 ? *padding_index_ + count : *padding_index_;
    assign(slice(table, 0, row, row + 1), 0);
  }
  register_affine(table, {});
}

ShardTensor Embedding::forward(const ShardTensor& x) {
  return embedding(brought_here(x), weight(), {.padding_index = padding_index_});
}

}  // namespace shardtensor::nn
