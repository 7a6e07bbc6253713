// Trains FiLM to fill the gaps of a series.

#include <absl/flags/flag.h>
#include <absl/strings/numbers.h>

#include "examples/common/errors.h"
#include "examples/film/model.h"

ABSL_FLAG(uint32_t, window, 48, "the rows that it imputes at once");
ABSL_FLAG(std::vector<std::string>, orders, {"32"},
          "the numbers of Legendre polynomials, as in 16,32");
ABSL_FLAG(std::vector<std::string>, scales, std::vector<std::string>({"1", "2", "4"}),
          "the memories' lengths, in windows");

namespace examples {
namespace {

std::vector<int64_t> positive_numbers(const char* flag, const std::vector<std::string>& words) {
  std::vector<int64_t> numbers(words.size());
  for (size_t index = 0; index < words.size(); ++index) {
    if (!absl::SimpleAtoi(words[index], &numbers[index]))
      fail_argument("%s has \"%s\"; give whole numbers", flag, words[index]);
    positive(flag, numbers[index]);
  }
  if (numbers.empty()) fail_argument("%s is empty; give at least one number", flag);
  return numbers;
}

void run(const TrainingContext& context) {
  const int64_t window = absl::GetFlag(FLAGS_window);
  if (window < 2) fail_argument("--window has to be 2 or more");
  window_starts("training", context.series.training, window);
  FilmImputer imputer(context, {window, positive_numbers("--orders", absl::GetFlag(FLAGS_orders)),
                                positive_numbers("--scales", absl::GetFlag(FLAGS_scales))});
  impute(context, imputer, window);
}

}  // namespace
}  // namespace examples

int main(int argc, char** argv) {
  return examples::run_series_program(
      argc, argv, "usage: film [OPTIONS]\nTrains FiLM to fill the gaps of a series.",
      examples::run);
}
