#include "shardtensor/ops/attention/rows.h"

#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {

AttentionRows AttentionRows::narrowed(const Box& part) const {
  const int tokens = box.shape.size() - 1;
  Shape offset = with_dim(part.offset, tokens + 1, 0);
  offset[tokens] -= box.offset[tokens];
  if (tokens > 0) offset[tokens - 1] *= group;
  AttentionRows rows = *this;
  rows.box = part;
  for (RowTensors* tensors : {&rows.inputs, &rows.outputs}) {
    for (Tensor& tensor : *tensors)
      tensor = tensor.slice({offset, shape_for(part, tensor.shape()[tokens + 1])});
  }
  return rows;
}

Shape AttentionRows::shape_for(const Box& part, int64_t width) const {
  Shape shape = with_dim(part.shape, part.shape.size(), width);
  if (shape.size() > 2) shape[shape.size() - 3] *= group;
  return shape;
}

int64_t total_width(const RowTensors& tensors) {
  int64_t width = 0;
  for (const Tensor& tensor : tensors) width += tensor.shape()[tensor.ndim() - 1];
  return width;
}

Tensor joined_columns(const RowTensors& tensors) {
  const Tensor& first = tensors[0];
  Tensor joined = Tensor::empty(with_extent(first.shape(), first.ndim() - 1, total_width(tensors)),
                                first.dtype(), first.device());
  const RowTensors places = split_columns(joined, tensors);
  for (size_t index = 0; index < tensors.size(); ++index) places[index].copy_from(tensors[index]);
  return joined;
}

RowTensors split_columns(const Tensor& joined, const RowTensors& models) {
  RowTensors views;
  int64_t begin = 0;
  for (const Tensor& model : models) {
    const int64_t end = begin + model.shape()[model.ndim() - 1];
    views.push_back(joined.slice(-1, begin, end));
    begin = end;
  }
  return views;
}

}  // namespace shardtensor::internal
