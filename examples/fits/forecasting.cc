#include "examples/fits/forecasting.h"

#include <cmath>

#include "examples/common/errors.h"
#include "shardtensor/core/guards.h"
#include "shardtensor/nn/losses.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/reductions.h"

namespace examples {

namespace st = shardtensor;

namespace {

// Fills each gap with the value before it, so that nothing leaks from the future. A gap at the
// start gets the mean, which is 0 in standard units.
st::Tensor forward_filled(const st::Tensor& values) {
  const st::Tensor filled = values.to(st::Device::cpu()).astype(st::DType::kFloat64);
  for (int64_t channel = 0; channel < filled.shape()[0]; ++channel) {
    double last = 0;
    for (double& value : std::span(filled.select(0, channel).data<double>(), filled.shape()[1]))
      last = value = std::isnan(value) ? last : value;
  }
  return filled.astype(values.dtype()).to(values.device());
}

struct Errors {
  double squared = 0;
  double absolute = 0;
};

struct Forecasting {
  st::ShardTensor predicted(std::span<const int64_t> starts) const {
    return model(windows_at(inputs, starts,
                            model.input_spec({starts.size(), series.channels(), look_back})));
  }

  st::ShardTensor targets(std::span<const int64_t> starts) const {
    return windows_at(series.values.slice(1, look_back, series.rows()), starts,
                      model.input_spec({starts.size(), series.channels(), horizon}));
  }

  // Returns the first rows of the windows whose horizons lie within `part`.
  std::vector<int64_t> starts_for(const char* name, Rows part) const {
    std::vector<int64_t> starts = window_starts(name, part, horizon);
    for (int64_t& start : starts) start -= look_back;
    return starts;
  }

  Errors errors_in(const std::vector<int64_t>& starts) const {
    Errors total;
    double count = 0;
    in_batches(starts, [&](std::span<const int64_t> some) {
      const st::ShardTensor guess = predicted(some);
      const st::ShardTensor truth = targets(some);
      const st::ShardTensor is_known = ~st::isnan(truth);
      total.squared +=
          st::nn::mse_loss(guess, truth, {is_known, st::nn::LossReduction::kSum}).item<double>();
      total.absolute +=
          st::nn::mae_loss(guess, truth, {is_known, st::nn::LossReduction::kSum}).item<double>();
      count += st::sum(is_known).item<double>();
    });
    if (count == 0)
      fail_argument("there are no values to score from row %d on; change --split",
                    starts[0] + look_back + 1);
    return {total.squared / count, total.absolute / count};
  }

  // Saves the forecast beyond the last row. The plot shows the last rows, with the forecasts of
  // their final horizon and of the next one.
  void save(const TrainingContext& context) const {
    const int64_t last = series.rows() - look_back;
    const st::Tensor both = predicted(std::array{last - horizon, last}).full_tensor();
    const std::array forecasts = {series.restored(both.select(0, 0)),
                                  series.restored(both.select(0, 1))};
    save_results(context, forecasts[1], last - horizon + 1, [&](int64_t channel) {
      const auto from = [&](int64_t first, const st::Tensor& rows) {
        std::vector<double> values(look_back + 2 * horizon, NAN);
        std::ranges::copy(rows.select(0, channel).to_vector<double>(), values.begin() + first);
        return values;
      };
      return std::vector<Curve>{
          {"data", from(0, series.original.slice(1, last - horizon, series.rows()))},
          {"last horizon", from(look_back, forecasts[0])},
          {"forecast", from(look_back + horizon, forecasts[1])}};
    });
  }

  const Series& series;
  st::Tensor inputs;
  st::nn::DataParallel& model;
  int64_t look_back;
  int64_t horizon;
};

}  // namespace

void forecast(const TrainingContext& context, st::nn::Module& forecaster, int64_t look_back,
              int64_t horizon) {
  const Series& series = context.series;
  st::nn::DataParallel model(forecaster, context.mesh);
  const Forecasting forecasting = {series, forward_filled(series.values), model, look_back,
                                   horizon};
  const std::vector<int64_t> training =
      window_starts("training", series.training, look_back + horizon);
  const std::vector<int64_t> validation = forecasting.starts_for("validation", series.validation);
  const std::vector<int64_t> test = forecasting.starts_for("test", series.test);
  const auto loss = [&](std::span<const int64_t> starts) {
    const st::ShardTensor truth = forecasting.targets(starts);
    return st::nn::mse_loss(forecasting.predicted(starts), truth,
                            {.mask = series.has_gaps ? ~st::isnan(truth) : st::ShardTensor()});
  };
  train(
      context, model,
      {.epochs = 50, .batch = 128, .rate = 5e-4, .starts = training, .loss = loss, .validate = [&] {
         return forecasting.errors_in(validation).squared;
       }});
  const st::no_grad guard;
  const Errors errors = forecasting.errors_in(test);
  forecasting.save(context);
  if (context.mesh.world().rank() == 0)
    absl::PrintF("test_mae=%.6f\ntest_mse=%.6f\n", errors.absolute, errors.squared);
}

}  // namespace examples
