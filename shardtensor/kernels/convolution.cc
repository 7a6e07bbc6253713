#include "shardtensor/kernels/convolution.h"

#include "shardtensor/base/strided/combine.h"
#include "shardtensor/kernels/algebra.h"
#include "shardtensor/kernels/device_kernels.h"
#include "shardtensor/kernels/tiles.h"

namespace shardtensor::internal {
namespace {

using enum ConvolutionPass;

// This class computes a convolution as one matrix product per group, with a column for each
// position of the output.
class Unfolded {
 public:
  Unfolded(const Filter& filter, const Tensor& input, const Tensor& weights, const Tensor& output)
      : groups_(filter.groups), input_(input), weight_(weights), output_(output.transpose(0, 1)) {
    const Shape& weight = weights.shape();
    Shape shape = {input.shape()[1]};
    Shape strides = {input.strides()[1]};
    for (int dim = 2; dim < weight.size(); ++dim) {
      shape.push_back(weight[dim]);
      strides.push_back(input.strides()[dim] * filter.dilation[dim - 2]);
    }
    shape.push_back(input.shape()[0]);
    strides.push_back(input.strides()[0]);
    for (int dim = 2; dim < weight.size(); ++dim) {
      shape.push_back(output.shape()[dim]);
      strides.push_back(input.strides()[dim] * filter.stride[dim - 2]);
    }
    taps_ = input.restrided(input.dtype(), shape, strides, input.storage_offset());
  }

  void run(ConvolutionPass pass) const {
    const int64_t groups = groups_;
    const int64_t rows = output_.shape()[0] / groups;
    const int64_t depth = weight_.numel() / output_.shape()[0];
    const int64_t columns = output_.numel() / output_.shape()[0];
    const Tensor weight = reshaped(weight_, {groups, rows, depth});
    const auto taps = [&] { return reshaped(taps_, {groups, depth, columns}); };
    const auto output = [&] { return reshaped(output_, {groups, rows, columns}); };
    if (pass == kForward) {
      output_.copy_from(reshaped(matrix_product(weight, taps()), output_.shape()));
    } else if (pass == kToWeight) {
      combine(ReduceOp::kSum, weight.region(),
              matrix_product(output(), taps().transpose(1, 2)).region());
    } else {
      fold(reshaped(matrix_product(weight.transpose(1, 2), output()), taps_.shape()));
    }
  }

 private:
  // Adds the terms into the input one tap at a time. The cells of one tap are distinct, but those
  // of different taps overlap.
  void fold(const Tensor& terms) const {
    input_.fill(0);
    Shape tap = taps_.shape();
    std::fill_n(tap.begin() + 1, input_.ndim() - 2, 1);
    for_each_tile_of(whole(taps_.shape()), tap, [&](const Box& box) {
      combine(ReduceOp::kSum, taps_.region().subregion(box), terms.region().subregion(box));
    });
  }

  int64_t groups_;
  const Tensor& input_;
  const Tensor& weight_;
  Tensor output_;  // The output is viewed as [channels, batch, space...].
  Tensor taps_;    // The input is viewed as [channels, taps..., batch, output space...].
};

}  // namespace

Convolve convolution(const Filter& filter) {
  return
      [filter, by_library = LibraryConvolve()](ConvolutionPass pass, const Tensor& input,
                                               const Tensor& weight, const Tensor& output) mutable {
        if (weight.numel() == 0) {
          if (pass != kToWeight) (pass == kForward ? output : input).fill(0);
          return;
        }
        if (weight.dtype() == DType::kFloat32) {
          if (!by_library) by_library = kernels_for(weight.device()).convolution(filter);
          if (by_library(pass, input, weight, output)) return;
        }
        Unfolded(filter, input, weight, output).run(pass);
      };
}

}  // namespace shardtensor::internal
