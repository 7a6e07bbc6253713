#include "examples/film/model.h"

#include <cmath>
#include <complex>
#include <numbers>

#include "shardtensor/core/factories.h"
#include "shardtensor/nn/layers.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/fft.h"
#include "shardtensor/ops/linalg.h"
#include "shardtensor/ops/random.h"
#include "shardtensor/ops/ranges.h"
#include "shardtensor/ops/shapes.h"

namespace examples {

namespace st = shardtensor;

namespace {

constexpr int64_t kWidth = 128;
constexpr int64_t kMaxModes = 32;

st::ShardSpec replicated_spec(const TrainingContext& context, const st::Shape& shape) {
  return st::ShardSpec(context.mesh, shape, {st::Replicate()});
}

// Returns the memory's states after one unit input, as [time, order]. Steps of `delta` are taken by
// the bilinear rule.
st::ShardTensor impulse_response(const TrainingContext& context, int64_t window, int64_t order,
                                 double delta) {
  const auto sign = [](int64_t power) { return power % 2 == 0 ? 1 : -1; };
  const st::ShardTensor a =
      st::from_function<double>(replicated_spec(context, {order, order}), [&](const st::Shape& i) {
        return (2 * i[0] + 1) * (i[0] < i[1] ? -1 : sign(i[0] - i[1] + 1));
      });
  const st::ShardTensor b =
      st::from_function<double>(replicated_spec(context, {order}),
                                [&](const st::Shape& i) { return (2 * i[0] + 1) * sign(i[0]); });
  const st::ShardTensor implicit = st::eye(a.spec()) - delta / 2 * a;
  const st::ShardTensor step = st::solve(implicit, st::eye(a.spec()) + delta / 2 * a);
  std::vector<st::ShardTensor> states = {st::solve(implicit, delta * b)};
  while (std::ssize(states) < window) states.push_back(st::matmul(step, states.back()));
  return st::stack(states);
}

// Returns what each Fourier mode of the memory adds to its state at the window's last step, as
// [input's time, order, mode].
st::ShardTensor mode_responses(const TrainingContext& context, const st::ShardTensor& impulse,
                               int64_t modes) {
  const int64_t window = impulse.shape()[0];
  std::vector<st::ShardTensor> spectra;
  for (int64_t delay = 0; delay < window; ++delay) {
    const st::ShardTensor states =
        st::pad(st::slice(impulse, 0, 0, window - delay), {{delay, 0}, 0});
    spectra.push_back(st::slice(st::rfft(st::transpose(states)), 1, 0, modes));
  }
  return st::stack(spectra) *
         st::from_function<std::complex<double>>(
             replicated_spec(context, {modes}), [&](const st::Shape& i) {
               const auto steps = static_cast<double>(window);
               return std::polar((i[0] == 0 ? 1 : 2) / steps,
                                 -2 * std::numbers::pi * static_cast<double>(i[0]) / steps);
             });
}

}  // namespace

class FilmImputer::Branch : public st::nn::Module {
 public:
  Branch(const TrainingContext& context, int64_t window, int64_t order, int64_t scale) {
    const int64_t modes = std::min(kMaxModes, window / 2);
    const double delta = 1 / (static_cast<double>(scale) * static_cast<double>(window));
    const auto part = [&] {
      return st::uniform(replicated_spec(context, {order, order, modes}),
                         {.high = std::pow(order, -2), .dtype = context.dtype});
    };
    const st::ShardTensor real = part();
    weight_ = register_parameter("weight", st::complex(real, part()));
    const st::ShardTensor impulse = impulse_response(context, window, order, delta);
    responses_ = register_buffer(
        "responses", st::astype(mode_responses(context, impulse, modes), weight_.dtype()));
    const st::ShardTensor polynomials = st::from_function<double>(
        replicated_spec(context, {order, window}), [&](const st::Shape& i) {
          return std::legendre(static_cast<unsigned>(i[0]),
                               2 * delta * static_cast<double>(window - i[1]) - 1);
        });
    polynomials_ = register_buffer("polynomials", st::astype(polynomials, context.dtype));
  }

  // Every step is linear in the window, so the branch is one matrix, whatever the batch.
  st::ShardTensor matrix() const {
    return st::matmul(st::real(st::einsum("tnk,nok->to", {responses_, weight_})), polynomials_);
  }

 private:
  st::ShardTensor weight_;
  st::ShardTensor responses_;
  st::ShardTensor polynomials_;
};

FilmImputer::FilmImputer(const TrainingContext& context, const FilmOptions& options) {
  const int64_t channels = context.series.channels();
  const st::nn::LayerOptions typed = {.dtype = context.dtype};
  embedding_ =
      &register_module("embedding", st::nn::Linear(context.mesh, 2 * channels, kWidth, typed));
  gain_ =
      register_parameter("gain", st::full(replicated_spec(context, {kWidth}), 1, context.dtype));
  shift_ =
      register_parameter("shift", st::zeros(replicated_spec(context, {kWidth}), context.dtype));
  for (const int64_t order : options.orders) {
    for (const int64_t scale : options.scales)
      branches_.push_back(&register_module("branch" + std::to_string(branches_.size()),
                                           Branch(context, options.window, order, scale)));
  }
  const auto& merge =
      register_module("merge", st::nn::Linear(context.mesh, std::ssize(branches_), 1, typed));
  merge_weight_ = merge.weight();
  merge_bias_ = merge.bias();
  projection_ =
      &register_module("projection", st::nn::Linear(context.mesh, kWidth, channels, typed));
}

st::nn::Value FilmImputer::call(const st::nn::Arguments& arguments) {
  std::vector<st::ShardTensor> matrices;
  matrices.reserve(branches_.size());
  for (const Branch* branch : branches_) matrices.push_back(branch->matrix());
  const st::ShardTensor merged =
      st::squeeze(st::linear(st::stack(matrices, -1), merge_weight_), -1);
  const st::ShardTensor u = gain_ * (*embedding_)(with_mask(arguments)) + shift_;
  const st::ShardTensor y = st::einsum("btc,th->bhc", {u, merged});
  return (*projection_)((y + (merge_bias_ - shift_)) / (gain_ + 1e-10));
}

}  // namespace examples
