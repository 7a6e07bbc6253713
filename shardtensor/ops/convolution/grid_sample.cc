#include <array>

#include "shardtensor/core/factories.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/convolution/grid_sampler.h"
#include "shardtensor/ops/derivatives.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/reductions.h"
#include "shardtensor/ops/resampling.h"
#include "shardtensor/ops/shapes.h"

namespace shardtensor {

using namespace internal;

namespace {

// This primitive samples an image, or with `spreads` is the adjoint of that. Its second input is
// the grid that the sampler was made from. Its derivative along a coordinate is the same pass with
// differentiated weights, which makes those of every order.
class SampleAtGrid final : public Primitive {
 public:
  SampleAtGrid(std::shared_ptr<const GridSampler> sampler, bool spreads, unsigned derivatives)
      : sampler_(std::move(sampler)), spreads_(spreads), derivatives_(derivatives) {}

  uint64_t hash() const override {
    return hash_of("SampleAtGrid", *sampler_, spreads_, derivatives_);
  }

  Tensors evaluate(Inputs inputs) const override {
    return {spreads_ ? sampler_->spread(inputs[0], derivatives_)
                     : sampler_->sample(inputs[0], derivatives_)};
  }

  bool saves_input(int input, WantedInputs wanted) const override {
    return input == 1 || wanted[1];
  }

  Tensors vjp(const BackwardContext& context) const override {
    const ShardTensor& grid = context.inputs[1];
    return context.for_each_wanted([&](int input) {
      if (input == 0)
        return dispatch(SampleAtGrid(sampler_, !spreads_, derivatives_),
                        std::array{context.gradient(), grid});
      const ShardTensor& image = spreads_ ? context.gradient() : context.inputs[0];
      const ShardTensor& samples = spreads_ ? context.inputs[0] : context.gradient();
      std::vector<ShardTensor> slopes;
      slopes.reserve(grid.ndim() - 2);
      for (int coordinate = 0; coordinate < grid.ndim() - 2; ++coordinate)
        slopes.push_back(
            shardtensor::dot(slope_along(coordinate, /*spreads=*/false, image, grid), samples, 1));
      return stack(slopes, -1);
    });
  }

  Tensors jvp(const ForwardContext& context) const override {
    const ShardTensor& source = context.inputs[0];
    const ShardTensor& grid = context.inputs[1];
    return sum_over_tangents(context, [&](int input) {
      if (input == 0) return context.dispatch_on(std::array{context.tangents[0], grid})[0];
      ShardTensor total;
      for (int coordinate = 0; coordinate < grid.ndim() - 2; ++coordinate) {
        const ShardTensor speed = unsqueeze(select(context.tangents[1], -1, coordinate), 1);
        const ShardTensor term = spreads_ ? slope_along(coordinate, true, source * speed, grid)
                                          : slope_along(coordinate, false, source, grid) * speed;
        total = total.defined() ? total + term : term;
      }
      return total;
    });
  }

 private:
  // The weights are at most linear along each coordinate, so a second derivative along it is 0.
  ShardTensor slope_along(int coordinate, bool spreads, const ShardTensor& source,
                          const ShardTensor& grid) const {
    if (sampler_->is_nearest() || (derivatives_ >> coordinate & 1) != 0)
      return zeros(spreads ? sampler_->image_spec() : sampler_->samples_spec(), source.dtype());
    return dispatch(SampleAtGrid(sampler_, spreads, derivatives_ | 1U << coordinate),
                    std::array{source, grid});
  }

  std::shared_ptr<const GridSampler> sampler_;
  bool spreads_;
  unsigned derivatives_;
};

}  // namespace

ShardTensor grid_sample(const Operand& x, const Operand& grid, const GridSampleOptions& options) {
  const std::vector<ShardTensor> operands = on_one_mesh("grid_sample", Operands{x, grid});
  const OperatorCall call("grid_sample", operands);
  const ShardTensor& image = operands[0];
  const ShardTensor& points = operands[1];
  const int dims = image.ndim() - 2;
  if (dims != 2 && dims != 3)
    throw_invalid_argument("x has to be [batch, channels, 2 or 3 dimensions of space]");
  if (points.ndim() != image.ndim() || points.shape()[0] != image.shape()[0] ||
      points.shape()[dims + 1] != dims) {
    throw_invalid_argument("the grid has to be [a batch of %d, %d dimensions, %d coordinates]",
                           image.shape()[0], dims, dims);
  }
  for (int dim = 2; dim < image.ndim(); ++dim) {
    if (image.shape()[dim] == 0) throw_invalid_argument("x has no cells along dimension %d", dim);
  }
  if (options.mode == Interpolation::kBicubic)
    throw_invalid_argument("it has no bicubic mode; use kLinear or kNearest");
  const DType dtype = real_result_type(operands);
  const DType working = at_least_single(dtype);
  const SampleAtGrid sample(std::make_shared<const GridSampler>(image, points, options, working),
                            /*spreads=*/false, /*derivatives=*/0);
  return converted_to(dispatch(sample, std::array{image, points}), dtype);
}

}  // namespace shardtensor
