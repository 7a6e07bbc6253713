#include "examples/fno/model.h"

#include <string>

#include "shardtensor/nn/layers.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/fft.h"
#include "shardtensor/ops/linalg.h"
#include "shardtensor/ops/random.h"

namespace examples {

namespace st = shardtensor;
namespace nn = st::nn;

namespace {

// Mixes the channels of each cell.
nn::Conv pointwise_layer(const st::DeviceMesh& mesh, int64_t inputs, int64_t outputs,
                         st::DType dtype) {
  return {mesh, inputs, outputs, {1, 1}, {}, {.dtype = dtype}};
}

// Mixes the channels of each low mode by a matrix of its own, and adds a pointwise layer.
class FourierLayer : public nn::Module {
 public:
  FourierLayer(const st::DeviceMesh& mesh, const FnoSizes& sizes, st::DType dtype)
      : modes_(sizes.modes),
        pointwise_(
            register_module("pointwise", pointwise_layer(mesh, sizes.width, sizes.width, dtype))) {
    const st::ShardSpec spec(mesh, {2 * modes_, modes_, sizes.width, sizes.width},
                             std::vector(mesh.shape().size(), st::Replicate()));
    const st::DType complex =
        dtype == st::DType::kFloat64 ? st::DType::kComplex128 : st::DType::kComplex64;
    weight_ = register_parameter(
        "weight",
        st::normal(spec, {.stddev = 1 / static_cast<double>(sizes.width), .dtype = complex}));
  }

 protected:
  // The inverse transform returns to the layout of `x`, so the sum moves nothing.
  st::ShardTensor forward(const st::ShardTensor& x) override {
    const st::FftnOptions low = {.n = {x.shape()[2], x.shape()[3]}, .modes = {modes_, modes_}};
    const st::ShardTensor mixed = st::einsum("bixy,xyio->boxy", {st::rfftn(x, low), weight_});
    return st::gelu(st::irfftn(mixed, low) + pointwise_(x));
  }

 private:
  int64_t modes_;
  nn::Conv& pointwise_;
  st::ShardTensor weight_;
};

}  // namespace

FourierNeuralOperator::FourierNeuralOperator(const st::DeviceMesh& mesh, const FnoSizes& sizes,
                                             st::DType dtype) {
  lift_ = &register_module("lift", pointwise_layer(mesh, 1, sizes.width, dtype));
  layers_.reserve(sizes.layers);
  for (int64_t layer = 0; layer < sizes.layers; ++layer)
    layers_.push_back(
        &register_module("layer" + std::to_string(layer), FourierLayer(mesh, sizes, dtype)));
  project_ = &register_module("project", pointwise_layer(mesh, sizes.width, 1, dtype));
}

st::ShardTensor FourierNeuralOperator::forward(const st::ShardTensor& x) {
  st::ShardTensor y = (*lift_)(x);
  for (Module* layer : layers_) y = (*layer)(y);
  return (*project_)(y);
}

}  // namespace examples
