#include "examples/surrogate/model.h"

#include "shardtensor/nn/norms.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/resampling.h"
#include "shardtensor/ops/shapes.h"

namespace examples {

namespace st = shardtensor;
namespace nn = st::nn;

UNet::UNet(const st::DeviceMesh& mesh, int64_t width, st::DType dtype) {
  constexpr int kLevels = 3;
  constexpr int64_t kGroups = 4;
  const auto block = [&](int64_t inputs, int64_t outputs) {
    nn::Sequential layers;
    for (const int64_t from : {inputs, outputs}) {
      layers.append(
          nn::Conv(mesh, from, outputs, {3, 3}, {.padding = {1}}, {.bias = false, .dtype = dtype}));
      layers.append(nn::GroupNorm(mesh, kGroups, outputs, {.dtype = dtype}));
      layers.append(nn::Lambda(st::relu));
    }
    return layers;
  };
  for (int level = 0; level < kLevels; ++level)
    down_.push_back(&register_module("down" + std::to_string(level),
                                     block(level == 0 ? 1 : width << (level - 1), width << level)));
  for (int level = kLevels - 2; level >= 0; --level) {
    const int64_t channels = width << level;
    widen_.push_back(&register_module("widen" + std::to_string(level),
                                      nn::ConvTranspose(mesh, 2 * channels, channels, {2, 2},
                                                        {.stride = {2}}, {.dtype = dtype})));
    up_.push_back(&register_module("up" + std::to_string(level), block(2 * channels, channels)));
  }
  head_ = &register_module("head", nn::Conv(mesh, width, 1, {1, 1}, {}, {.dtype = dtype}));
}

st::ShardTensor UNet::forward(const st::ShardTensor& x) {
  std::vector<st::ShardTensor> skips;
  skips.reserve(down_.size());
  for (Module* block : down_)
    skips.push_back((*block)(skips.empty() ? x : st::max_pool(skips.back(), {2, 2})));
  st::ShardTensor y = skips.back();
  for (size_t stage = 0; stage < up_.size(); ++stage) {
    skips.pop_back();
    y = (*up_[stage])(st::concatenate({skips.back(), (*widen_[stage])(y)}, 1));
  }
  return (*head_)(y);
}

}  // namespace examples
