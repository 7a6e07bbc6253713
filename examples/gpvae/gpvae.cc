// Trains GP-VAE to fill the gaps of a series.

#include <absl/flags/flag.h>

#include <cmath>
#include <optional>

#include "examples/common/errors.h"
#include "examples/gpvae/model.h"

ABSL_FLAG(uint32_t, window, 48, "the rows that it imputes at once");
ABSL_FLAG(uint32_t, latents, 8, "the number of latent series");
ABSL_FLAG(std::string, kernel, "cauchy", "the prior's: cauchy, rbf, matern or diffusion");
ABSL_FLAG(std::optional<double>, length_scale, {},
          "the kernel's length in rows, or for diffusion the covariance of neighbours");
ABSL_FLAG(uint32_t, kernel_scales, 1,
          "the number of groups of latents, each with half the length of the last");
ABSL_FLAG(double, beta, 0.2, "the weight of the KL term");
ABSL_FLAG(uint32_t, draws, 1, "the number of samples that a window's loss averages");
ABSL_FLAG(uint32_t, importance_samples, 1,
          "the samples of each draw, which above 1 are weighted by importance");

namespace examples {
namespace {

double covariance(const std::string& kernel, double length, double distance) {
  const double scaled = distance / length;
  if (kernel == "cauchy") return 1 / (1 + scaled * scaled) + (distance == 0 ? 0.001 : 0);
  if (kernel == "rbf") return std::exp(-scaled * scaled);
  if (kernel == "matern") return std::exp(-distance / std::sqrt(length));
  if (kernel == "diffusion") return distance == 0 ? 1 : distance == 1 ? length : 0;
  fail_argument("--kernel is \"%s\"; give cauchy, rbf, matern or diffusion", kernel);
}

void run(const TrainingContext& context) {
  const std::string kernel = absl::GetFlag(FLAGS_kernel);
  const double length = absl::GetFlag(FLAGS_length_scale)
                            .value_or(kernel == "diffusion" ? 0.4
                                      : kernel == "rbf"     ? 1.5
                                                            : 7);
  const double beta = absl::GetFlag(FLAGS_beta);
  // Beyond these lengths, the covariance is not positive definite in single precision.
  const double longest = kernel == "diffusion" ? 0.5 : kernel == "rbf" ? 2.5 : HUGE_VAL;
  if (!(length > 0 && length < longest))
    fail_argument("--length-scale is %g, and for %s has to be above 0 and below %g", length, kernel,
                  longest);
  if (!(beta >= 0)) fail_argument("--beta is %g, and has to be 0 or more", beta);
  const int64_t window = positive("--window", absl::GetFlag(FLAGS_window));
  const int64_t latents = positive("--latents", absl::GetFlag(FLAGS_latents));
  const int64_t scales = positive("--kernel-scales", absl::GetFlag(FLAGS_kernel_scales));
  const int64_t group = (latents + scales - 1) / scales;
  window_starts("training", context.series.training, window);
  const auto of_latent = [=](int64_t latent, double distance) {
    return covariance(kernel, std::ldexp(length, -static_cast<int>(latent / group)), distance);
  };
  GpVae model(context,
              {window, latents, of_latent, beta, positive("--draws", absl::GetFlag(FLAGS_draws)),
               positive("--importance-samples", absl::GetFlag(FLAGS_importance_samples))});
  impute(context, model, window);
}

}  // namespace
}  // namespace examples

int main(int argc, char** argv) {
  return examples::run_series_program(
      argc, argv, "usage: gpvae [OPTIONS]\nTrains GP-VAE to fill the gaps of a series.",
      examples::run);
}
