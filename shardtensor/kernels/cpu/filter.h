#pragma once

#include <functional>

#include "shardtensor/kernels/portable/libraries.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// A convolution with no padding, from [batch, channels, space...] to the like, where the input is
/// just as large as the output needs.
struct Filter {
  /// Compact: [output channels, input channels / groups, taps...].
  Tensor weight;
  Shape stride;
  Shape dilation;
  int64_t groups;

  ConvolutionShape shape_for(const Tensor& input) const {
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

using Convolve = std::function<void(const Tensor& input, const Tensor& output)>;

}  // namespace shardtensor::internal
