#include "examples/gpvae/model.h"

#include <cmath>
#include <numbers>

#include "shardtensor/core/factories.h"
#include "shardtensor/nn/layers.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/linalg.h"
#include "shardtensor/ops/random.h"
#include "shardtensor/ops/ranges.h"
#include "shardtensor/ops/reductions.h"
#include "shardtensor/ops/shapes.h"

namespace examples {

namespace st = shardtensor;
namespace nn = st::nn;

namespace {

constexpr int64_t kHidden = 64;
const double kLogTwoPi = std::log(2 * std::numbers::pi);

st::ShardTensor swap_last_dims(const st::ShardTensor& x) { return st::transpose(x, -2, -1); }

st::ShardTensor finite_or_zero(const st::ShardTensor& x) {
  return st::where(st::isfinite(x), x, 0);
}

// Returns the inverse of the transposed bidiagonal factor of a precision matrix. Each of the
// factor's two bands is given as [..., time].
st::ShardTensor covariance_factor(const st::ShardTensor& diagonal, const st::ShardTensor& beside) {
  const int64_t window = diagonal.shape()[diagonal.ndim() - 1];
  const auto band = [&](int64_t offset) {
    return st::eye(st::ShardSpec(diagonal.mesh(), {window, window}, {st::Replicate()}),
                   {offset, diagonal.dtype()});
  };
  const st::ShardTensor lower =
      st::unsqueeze(diagonal, -2) * band(0) + st::unsqueeze(beside, -2) * band(-1);
  return st::solve_triangular(lower, band(0));
}

}  // namespace

GpVae::GpVae(const TrainingContext& context, GpVaeOptions options) : options_(std::move(options)) {
  const int64_t channels = context.series.channels();
  const int64_t latents = options_.latents;
  const auto linear = [&](int64_t inputs, int64_t outputs) {
    return nn::Linear(context.mesh, inputs, outputs, {.dtype = context.dtype});
  };
  // Braces construct the layers from left to right, so their weights are drawn in a fixed order.
  encoder_ = &register_module(
      "encoder",
      nn::Sequential{nn::Lambda(swap_last_dims),
                     nn::Conv(context.mesh, channels, kHidden, {3}, {.padding = {1}},
                              {.dtype = context.dtype}),
                     nn::Lambda(swap_last_dims), linear(kHidden, kHidden), nn::Lambda(st::relu)});
  mean_head_ = &register_module("mean", linear(kHidden, latents));
  precision_head_ = &register_module("precision", linear(kHidden, 2 * latents));
  decoder_ =
      &register_module("decoder", nn::Sequential{linear(latents, kHidden), nn::Lambda(st::relu),
                                                 linear(kHidden, kHidden), nn::Lambda(st::relu),
                                                 linear(kHidden, channels)});
  const int64_t window = options_.window;
  const st::ShardTensor covariance = st::from_function<double>(
      st::ShardSpec(context.mesh, {latents, window, window}, {st::Replicate()}),
      [&](const st::Shape& i) {
        return options_.kernel(i[0], static_cast<double>(std::abs(i[1] - i[2])));
      });
  prior_ = &register_module(
      "prior",
      nn::MultivariateNormal(
          st::zeros(st::ShardSpec(context.mesh, {window}, {st::Replicate()}), context.dtype),
          st::astype(covariance, context.dtype)));
}

st::ShardTensor GpVae::loss(const st::ShardTensor& output, const MaskedBatch& /*batch*/) const {
  return st::mean(output);
}

nn::Value GpVae::call(const nn::Arguments& arguments) {
  const st::ShardTensor& x = arguments[0].tensor();
  const st::ShardTensor features = (*encoder_)(x);
  if (!is_training()) return (*decoder_)((*mean_head_)(features));

  // The posterior has the shape [batch, latent, time], and its samples have [sample, draw] in front
  // of that.
  const st::ShardTensor mean = swap_last_dims((*mean_head_)(features));
  const st::ShardTensor bands = swap_last_dims(st::sigmoid((*precision_head_)(features)));
  const st::ShardTensor diagonal = 1 + st::slice(bands, 1, 0, st::kEnd, 2);
  const st::ShardTensor factor = covariance_factor(diagonal, st::slice(bands, 1, 1, st::kEnd, 2));
  const st::Shape shape = {options_.importance_samples, options_.draws, x.shape()[0],
                           options_.latents, options_.window};
  const st::ShardTensor noise =
      st::normal(st::ShardSpec(x.mesh(), shape, {st::Shard(2)}), {.dtype = x.dtype()});
  const st::ShardTensor z = mean + st::einsum("bdts,jkbds->jkbdt", {factor, noise});

  const st::ShardTensor nll_terms =
      0.5 * (st::pow((*decoder_)(swap_last_dims(z))-x, 2) + kLogTwoPi);
  const st::ShardTensor nll =
      st::sum(st::where(arguments[1].tensor(), finite_or_zero(nll_terms), 0), {-2, -1});
  if (options_.importance_samples == 1) {
    const st::ShardTensor kl = st::sum(finite_or_zero(prior_->kl_divergence_of(mean, factor)), -1);
    return st::mean(nll, {0, 1}) + options_.beta * kl;
  }
  const st::ShardTensor log_q =
      st::sum(st::log(diagonal) - 0.5 * (noise * noise + kLogTwoPi), {-2, -1});
  return -st::mean(st::logsumexp(st::sum(prior_->log_prob(z), -1) - log_q - nll, 0), 0);
}

}  // namespace examples
