#include "examples/fits/model.h"

#include <algorithm>
#include <cmath>

#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/fft.h"
#include "shardtensor/ops/linalg.h"
#include "shardtensor/ops/random.h"
#include "shardtensor/ops/reductions.h"
#include "shardtensor/ops/shapes.h"

namespace examples {

namespace st = shardtensor;

int64_t default_cut_off(int64_t look_back) {
  return std::min(6 * (look_back / 24 + 1) + 10, look_back / 2 + 1);
}

Fits::Fits(const st::DeviceMesh& mesh, const FitsOptions& options) : options_(options) {
  const int64_t outputs =
      options.cut_off * (options.look_back + options.horizon) / options.look_back;
  const double bound = 1 / std::sqrt(options.cut_off);
  const auto drawn = [&](const st::Shape& shape) {
    return st::complex(
        st::uniform(st::ShardSpec(mesh, shape, {st::Replicate()}), {-bound, bound, options.dtype}),
        0);
  };
  weight_ = register_parameter("weight", drawn({outputs, options.cut_off}));
  bias_ = register_parameter("bias", drawn({outputs}));
}

st::ShardTensor Fits::forward(const st::ShardTensor& x) {
  const int64_t length = options_.look_back + options_.horizon;
  const auto extended = [&](const st::ShardTensor& window) {
    const st::ShardTensor low = st::slice(st::rfft(window), -1, 0, options_.cut_off);
    const st::ShardTensor whole = st::irfft(st::linear(low, weight_, bias_), {.n = length});
    const double stretch = static_cast<double>(length) / static_cast<double>(options_.look_back);
    return stretch * st::slice(whole, -1, -options_.horizon);
  };
  if (!options_.normalizes) return extended(x);
  const st::ShardTensor mean = st::mean(x, -1, {.keepdims = true});
  const st::ShardTensor deviation = st::sqrt(st::var(x, -1, {.keepdims = true, .ddof = 1}) + 1e-5);
  return extended((x - mean) / deviation) * deviation + mean;
}

}  // namespace examples
