#pragma once

#include <functional>

#include "shardtensor/kernels/portable/libraries.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// A convolution with no padding, from [batch, channels, space...] to the like, where the input is
/// just as large as the output needs.
struct Filter {
  Shape stride;
  Shape dilation;
  int64_t groups;

  ConvolutionShape shape_for(const Tensor& input, const Tensor& weight) const {
    ConvolutionShape shape = {input.ndim() - 2, input.shape()[0], input.shape()[1],
                              weight.shape()[0], groups};
    for (int dim = 0; dim < shape.dims; ++dim) {
      shape.input[dim] = input.shape()[dim + 2];
      shape.taps[dim] = weight.shape()[dim + 2];
      shape.stride[dim] = stride[dim];
      shape.dilation[dim] = dilation[dim];
    }
    return shape;
  }
};

/// Sets a tile's input or output, or adds to the weight, which is compact: [output channels, input
/// channels / groups, taps...]. What it has read must not change while it lives.
using Convolve = std::function<void(ConvolutionPass pass, const Tensor& input, const Tensor& weight,
                                    const Tensor& output)>;

}  // namespace shardtensor::internal
