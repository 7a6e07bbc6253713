#include "shardtensor/kernels/convolution.h"

#include "shardtensor/base/combine.h"
#include "shardtensor/base/cuda/driver.h"
#include "shardtensor/kernels/algebra.h"
#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/tiles.h"

namespace shardtensor::internal {
namespace {

using enum ConvolutionPass;

// A convolution as one product of matrices per group, whose columns are the output's positions.
class Unfolded {
 public:
  Unfolded(const Filter& filter, const Tensor& input, const Tensor& output)
      : filter_(filter), input_(input), output_(output.transpose(0, 1)) {
    const Shape& weight = filter.weight.shape();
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
    const int64_t groups = filter_.groups;
    const int64_t rows = output_.shape()[0] / groups;
    const int64_t depth = filter_.weight.numel() / output_.shape()[0];
    const int64_t columns = output_.numel() / output_.shape()[0];
    const Tensor weight = reshaped(filter_.weight, {groups, rows, depth});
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
  // The cells of one tap are distinct, but those of different taps are not.
  void fold(const Tensor& terms) const {
    input_.fill(0);
    Shape tap = taps_.shape();
    std::fill_n(tap.begin() + 1, input_.ndim() - 2, 1);
    for_each_tile_of(whole(taps_.shape()), tap, [&](const Box& box) {
      combine(ReduceOp::kSum, taps_.region().subregion(box), terms.region().subregion(box));
    });
  }

  const Filter& filter_;
  const Tensor& input_;
  Tensor output_;  // [channels, batch, space...]
  Tensor taps_;    // The input as [channels, taps..., batch, output space...].
};

// False if there is no cuDNN, or it has no algorithm for this.
bool run_cudnn(ConvolutionPass pass, const Filter& filter, const Tensor& input,
               const Tensor& output) {
  if (std::max({input.numel(), output.numel(), filter.weight.numel()}) > INT32_MAX) return false;
  const auto packed = [](const Tensor& tensor, bool is_result) {
    if (tensor.is_contiguous()) return tensor;
    return is_result ? Tensor::empty(tensor.shape(), tensor.dtype(), tensor.device())
                     : tensor.clone();
  };
  const Tensor from = packed(input, pass == kToInput);
  const Tensor to = packed(output, pass == kForward);
  const Convolution call = {pass, filter.shape_for(input), from.data<float>(),
                            filter.weight.data<float>(), to.data<float>()};
  if (!cuda::driver().convolve(call, current_stream(input.device()))) return false;
  if (pass == kForward && !output.is_contiguous()) output.copy_from(to);
  return true;
}

}  // namespace

Convolve convolution(ConvolutionPass pass, const Filter& filter) {
  if (filter.weight.numel() == 0) {
    return [pass](const Tensor& input, const Tensor& output) {
      if (pass != kToWeight) (pass == kForward ? output : input).fill(0);
    };
  }
  const bool is_single = filter.weight.dtype() == DType::kFloat32;
  if (is_single && filter.weight.device().is_cpu()) return cpu::convolution(pass, filter);
  return [=](const Tensor& input, const Tensor& output) {
    if (!is_single || !run_cudnn(pass, filter, input, output))
      Unfolded(filter, input, output).run(pass);
  };
}

}  // namespace shardtensor::internal
