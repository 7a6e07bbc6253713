#include "shardtensor/ops/ordering/lines.h"

#include "shardtensor/core/spec_builder.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {

void require_ordered(DType dtype) {
  if (is_complex(dtype))
    throw_invalid_argument("%s numbers have no order; pass their real part or their abs",
                           to_string(dtype));
}

// Elements count as few if that many from every piece together are no more than one piece has.
ShardSpec spec_of_chosen(const ShardSpec& spec, int dim, int64_t count) {
  SpecBuilder builder(spec);
  const int64_t extent = builder.shape[dim];
  const int64_t pieces = builder.pieces(dim);
  builder.resize(dim, count);
  if (count < extent && (count <= extent / pieces / pieces || builder.shape.numel() == 1))
    builder.unshard(dim, Replicate());
  return builder.spec();
}

Tensor lines_along(const Tensor& part, int dim) {
  return reshaped(contiguous(part.transpose(dim, -1)),
                  {without_dim(part.shape(), dim).numel(), part.shape()[dim]});
}

Tensor from_lines(const Tensor& lines, const Shape& shape, int dim) {
  Shape transposed = shape;
  std::swap(transposed[dim], transposed[shape.size() - 1]);
  return contiguous(reshaped(lines, transposed).transpose(dim, -1));
}

}  // namespace shardtensor::internal
