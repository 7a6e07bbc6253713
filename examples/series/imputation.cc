#include "examples/series/imputation.h"

#include <absl/flags/flag.h>

#include <cmath>

#include "examples/common/errors.h"
#include "shardtensor/core/guards.h"
#include "shardtensor/nn/losses.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/random.h"
#include "shardtensor/ops/reductions.h"
#include "shardtensor/ops/shapes.h"

ABSL_FLAG(double, hide, 0.2, "the share of known values that an imputer is trained to guess");

namespace examples {

namespace st = shardtensor;

namespace {

// Validation and the test hide this share of the values, whatever --hide says.
constexpr double kHiddenShare = 0.2;
constexpr int64_t kPlottedWindows = 4;

// These are mean absolute errors on hidden values, in standard units.
struct Errors {
  double of_model = 0;
  double of_mean = 0;
};

struct Imputation {
  MaskedBatch masked(std::span<const int64_t> starts, double hidden_share,
                     const st::Generator& generator) const {
    const st::ShardSpec spec = model.input_spec({starts.size(), series.channels(), window});
    const st::ShardTensor values =
        st::clone(st::transpose(windows_at(series.values, starts, spec), 1, 2));
    const st::ShardTensor is_known = ~st::isnan(values);
    const st::ShardTensor is_hidden =
        is_known & (st::uniform(values.spec(), {.generator = generator}) < hidden_share);
    const st::ShardTensor is_visible = is_known ^ is_hidden;
    return {st::where(is_visible, values, 0), is_visible, is_hidden, values};
  }

  st::ShardTensor run(const MaskedBatch& batch) const {
    return model({.positional = {batch.input, batch.is_visible}}).tensor();
  }

  // Scores the windows at `starts`. Every call hides the same values of them.
  Errors errors_in(const std::vector<int64_t>& starts) const {
    const st::Generator generator(starts[0]);
    Errors total;
    double count = 0;
    in_batches(starts, [&](std::span<const int64_t> some) {
      const MaskedBatch batch = masked(some, kHiddenShare, generator);
      const st::nn::LossOptions hidden = {batch.is_hidden, st::nn::LossReduction::kSum};
      total.of_model += st::nn::mae_loss(run(batch), batch.truth, hidden).item<double>();
      total.of_mean += st::nn::mae_loss(batch.truth, 0, hidden).item<double>();
      count += st::sum(batch.is_hidden).item<double>();
    });
    if (count == 0)
      fail_argument("there are too few values from row %d on to hide any; change --split",
                    starts[0] + 1);
    return {total.of_model / count, total.of_mean / count};
  }

  // Returns the series with its gaps filled, as [channels, rows]. The result is valid on rank 0
  // only. The windows lie end to end, except that the last may overlap the one before.
  st::Tensor filled() const {
    std::vector<int64_t> starts = window_starts("whole", {0, series.rows()}, window, window);
    if (series.rows() % window != 0) starts.push_back(series.rows() - window);
    const st::Tensor estimates =
        st::Tensor::zeros(series.values.shape(), series.values.dtype(), series.values.device());
    in_batches(starts, [&](std::span<const int64_t> some) {
      const st::Tensor windows = run(masked(some, 0, st::Generator())).gather(0);
      for (int64_t index = 0; windows.defined() && index < std::ssize(some); ++index)
        estimates.slice(1, some[index], some[index] + window)
            .copy_from(windows.select(0, index).transpose(0, 1));
    });
    const st::Tensor result = series.restored(estimates);
    const std::span known(series.original.data<double>(), result.numel());
    std::transform(
        known.begin(), known.end(), result.data<double>(), result.data<double>(),
        [](double value, double estimate) { return std::isnan(value) ? estimate : value; });
    return result;
  }

  // Saves the filled series. The plot shows the first test windows, with some of their values
  // hidden.
  void save(const TrainingContext& context, std::span<const int64_t> starts) const {
    const MaskedBatch batch = masked(starts.first(std::min<size_t>(starts.size(), kPlottedWindows)),
                                     kHiddenShare, st::Generator());
    const auto in_rows = [&](const st::ShardTensor& mask, const st::ShardTensor& values) {
      return series.restored(
          st::flatten(st::where(mask, values, NAN), 0, 1).full_tensor().transpose(0, 1));
    };
    const std::array rows = {in_rows(batch.is_visible, batch.truth),
                             in_rows(~batch.is_visible, run(batch)),
                             in_rows(batch.is_hidden, batch.truth)};
    save_results(context, filled(), starts[0] + 1, [&](int64_t channel) {
      const auto row = [&](int which) {
        return rows[which].select(0, channel).to_vector<double>();
      };
      return std::vector<Curve>{
          {"given", row(0)}, {"imputed", row(1), true}, {"held out", row(2), true}};
    });
  }

  const Series& series;
  st::nn::DataParallel& model;
  int64_t window;
};

}  // namespace

st::ShardTensor Imputer::loss(const st::ShardTensor& output, const MaskedBatch& batch) const {
  return st::nn::mae_loss(output, batch.truth, {.mask = batch.is_visible}) +
         st::nn::mae_loss(output, batch.truth, {.mask = batch.is_hidden});
}

st::ShardTensor Imputer::with_mask(const st::nn::Arguments& arguments) {
  const st::ShardTensor& input = arguments[0].tensor();
  return st::concatenate({input, st::astype(arguments[1].tensor(), input.dtype())}, -1);
}

const char* imputation_flags_file() { return __FILE__; }

void impute(const TrainingContext& context, Imputer& imputer, int64_t window) {
  const Series& series = context.series;
  const st::World& world = context.mesh.world();
  const double hidden_share = absl::GetFlag(FLAGS_hide);
  if (!(hidden_share >= 0 && hidden_share < 1))
    fail_argument("--hide is %g, and has to be 0 or more, and below 1", hidden_share);
  st::nn::DataParallel model(imputer, context.mesh);
  const Imputation imputation = {series, model, window};
  const std::vector<int64_t> training = window_starts("training", series.training, window);
  const std::vector<int64_t> validation =
      window_starts("validation", series.validation, window, window);
  const std::vector<int64_t> test = window_starts("test", series.test, window, window);
  const auto loss = [&](std::span<const int64_t> starts) {
    const MaskedBatch batch = imputation.masked(starts, hidden_share, st::Generator::of(world));
    return imputer.loss(imputation.run(batch), batch);
  };
  train(
      context, model,
      {.epochs = 10, .batch = 32, .rate = 0.01, .starts = training, .loss = loss, .validate = [&] {
         return imputation.errors_in(validation).of_model;
       }});
  const st::no_grad guard;
  const Errors errors = imputation.errors_in(test);
  imputation.save(context, test);
  if (world.rank() == 0)
    absl::PrintF("mean_fill_mae=%.6f\ntest_mae=%.6f\n", errors.of_mean, errors.of_model);
}

}  // namespace examples
