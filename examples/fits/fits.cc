// Trains FITS to forecast a series, or to fill its gaps.

#include <absl/flags/flag.h>

#include <optional>

#include "examples/common/errors.h"
#include "examples/fits/forecasting.h"
#include "examples/fits/model.h"
#include "examples/series/imputation.h"
#include "shardtensor/nn/layers.h"
#include "shardtensor/ops/shapes.h"

ABSL_FLAG(uint32_t, look_back, 360, "the rows that a forecast is made from");
ABSL_FLAG(uint32_t, horizon, 96, "the rows to forecast");
ABSL_FLAG(bool, impute, false, "fills gaps instead of forecasting");
ABSL_FLAG(uint32_t, window, 48, "the rows that it imputes at once");
ABSL_FLAG(std::optional<int64_t>, cut_off, {}, "the number of frequencies to keep");

namespace examples {
namespace {

namespace st = shardtensor;

class FitsImputer : public Imputer {
 public:
  FitsImputer(const TrainingContext& context, const FitsOptions& options) {
    const int64_t channels = context.series.channels();
    const auto swap_last_dims = [](const st::ShardTensor& x) { return st::transpose(x, 1, 2); };
    st::nn::Sequential layers(
        st::nn::Linear(context.mesh, 2 * channels, channels, {.dtype = context.dtype}));
    layers.append(st::nn::Lambda(swap_last_dims));
    layers.append(Fits(context.mesh, options));
    layers.append(st::nn::Lambda(swap_last_dims));
    layers.append(st::nn::Linear(context.mesh, channels, channels, {.dtype = context.dtype}));
    layers_ = &register_module("layers", std::move(layers));
  }

 protected:
  st::nn::Value call(const st::nn::Arguments& arguments) override {
    return (*layers_)(with_mask(arguments));
  }

 private:
  Module* layers_;
};

void run(const TrainingContext& context) {
  const bool imputes = absl::GetFlag(FLAGS_impute);
  const int64_t length = absl::GetFlag(imputes ? FLAGS_window : FLAGS_look_back);
  const int64_t horizon = imputes ? 0 : positive("--horizon", absl::GetFlag(FLAGS_horizon));
  const int64_t cut_off = absl::GetFlag(FLAGS_cut_off).value_or(default_cut_off(length));
  if (length < 2) fail_argument("%s has to be 2 or more", imputes ? "--window" : "--look-back");
  window_starts("training", context.series.training, length + horizon);
  if (cut_off < 1 || cut_off > length / 2 + 1)
    fail_argument("--cut-off is %d, and %d rows have 1 to %d frequencies", cut_off, length,
                  length / 2 + 1);
  const FitsOptions options = {length, horizon, cut_off, /*normalizes=*/!imputes, context.dtype};
  if (imputes) {
    FitsImputer imputer(context, options);
    impute(context, imputer, length);
  } else {
    Fits fits(context.mesh, options);
    forecast(context, fits, length, horizon);
  }
}

}  // namespace
}  // namespace examples

int main(int argc, char** argv) {
  return examples::run_series_program(
      argc, argv, "usage: fits [OPTIONS]\nTrains FITS to forecast a series, or to fill its gaps.",
      examples::run);
}
