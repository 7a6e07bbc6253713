#include "examples/series/series.h"

#include <absl/flags/flag.h>
#include <absl/strings/numbers.h>

#include <cmath>
#include <numbers>
#include <random>

#include "examples/common/errors.h"
#include "examples/series/table.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/scatter.h"

ABSL_FLAG(std::string, data, "",
          "a CSV file with a row for each time step, instead of the built-in series");
ABSL_FLAG(std::vector<std::string>, columns, {},
          "the names or positions of its columns to use, as in a,b");
ABSL_FLAG(std::string, separator, "",
          "the character between its cells, or tab, if not the one found");
ABSL_FLAG(std::string, decimal, "", "its decimal mark, . or , if not the one found");
ABSL_FLAG(std::string, encoding, "", "its encoding, such as UTF-16 or WINDOWS-1252, if not UTF-8");
ABSL_FLAG(
    std::vector<std::string>, split, {},
    "the rows for training, validation and test, as counts or as fractions such as 0.7,0.1,0.2");

namespace examples {

namespace st = shardtensor;

namespace {

// The built-in series has daily and weekly waves in hourly rows, with noise, and with a twentieth
// of its cells missing.
Table built_in_table() {
  constexpr int kRows = 3000;
  std::mt19937_64 engine(1);  // NOLINT(cert-msc51-cpp)
  const auto uniform = [&] { return std::ldexp(static_cast<double>(engine() >> 11), -53); };
  Table table = {{"load", "temperature", "flow", "pressure"}, {}, {}};
  for (int channel = 0; channel < 4; ++channel) {
    std::vector<double>& column = table.columns.emplace_back();
    for (int row = 0; row < kRows; ++row) {
      const auto wave = [&](double period) {
        return std::sin(2 * std::numbers::pi * row / period + channel);
      };
      const double value =
          10 * channel + 2 * wave(24) + (channel % 2) * wave(12) + wave(168) + uniform() - 0.5;
      column.push_back(uniform() < 0.05 ? NAN : value);
    }
  }
  return table;
}

Table table_from_flags() {
  const std::string path = absl::GetFlag(FLAGS_data);
  const std::string separator = absl::GetFlag(FLAGS_separator);
  const std::string decimal = absl::GetFlag(FLAGS_decimal);
  const std::string encoding = absl::GetFlag(FLAGS_encoding);
  CsvOptions options = {.columns = absl::GetFlag(FLAGS_columns)};
  if (path.empty() && !(separator.empty() && decimal.empty() && options.columns.empty()))
    fail_argument("--columns, --separator and --decimal describe a file; name one with --data");
  if (path.empty() && !encoding.empty())
    fail_argument("--encoding describes a file; name one with --data");
  if (path.empty()) return built_in_table();
  if (!encoding.empty()) options.encoding = encoding;
  const bool is_tab = separator == "tab" || separator == "\\t";
  if (separator.size() > 1 && !is_tab)
    fail_argument("--separator is \"%s\"; give one character, or tab", separator);
  if (!separator.empty()) options.separator = is_tab ? '\t' : separator[0];
  if (!decimal.empty() && decimal != "." && decimal != ",")
    fail_argument("--decimal is \"%s\"; give . or ,", decimal);
  if (!decimal.empty()) options.decimal = decimal[0];
  return read_csv(path, options);
}

// The ETT data sets have a split of their own: 12, 4 and 4 months of 30 days.
std::vector<int64_t> split_of(const Table& table) {
  const int64_t rows = std::ssize(table.columns[0]);
  std::vector<std::string> words = absl::GetFlag(FLAGS_split);
  const bool is_ett =
      table.names == std::vector<std::string>{"HUFL", "HULL", "MUFL", "MULL", "LUFL", "LULL", "OT"};
  if (words.empty() && is_ett && (rows == 17420 || rows == 69680)) {
    const int64_t month = rows / 17420 * 30 * 24;
    return {12 * month, 4 * month, 4 * month};
  }
  if (words.empty()) words = {"0.7", "0.1", "0.2"};
  std::vector<int64_t> counts;
  double end = 0;
  for (const std::string& word : words) {
    double part = 0;
    if (words.size() != 3 || !absl::SimpleAtod(word, &part) || !(part > 0))
      fail_argument("--split takes three positive numbers, such as 0.7,0.1,0.2 or 700,100,200");
    const double start =
        std::exchange(end, end + (part < 1 ? part * static_cast<double>(rows) : part));
    if (std::round(end) > static_cast<double>(rows))
      fail_argument("--split asks for more than the %d rows that there are", rows);
    counts.push_back(std::llround(end) - std::llround(start));
  }
  return counts;
}

void check_training_rows(const Table& table, int64_t count) {
  for (size_t channel = 0; channel < table.columns.size(); ++channel) {
    const std::span training(table.columns[channel].data(), count);
    if (std::ranges::all_of(training, [](double value) { return std::isnan(value); })) {
      fail_argument(
          "channel %d has no value in the %d training rows; leave it out with --columns, or change "
          "--split",
          channel + 1, count);
    }
  }
}

st::Tensor from_rank_0(const st::Tensor& tensor, const st::DeviceMesh& mesh) {
  return st::scatter_tensor(tensor, 0, mesh, {st::Replicate()}).local().to(st::Device::cpu());
}

}  // namespace

const char* Series::flags_file() { return __FILE__; }

Series Series::from_flags(const st::DeviceMesh& mesh, st::DType dtype) {
  Series series;
  st::Tensor split;
  mesh.world().agree([&] {
    if (mesh.world().rank() != 0) return;
    const Table table = table_from_flags();
    const std::vector<int64_t> counts = split_of(table);
    check_training_rows(table, counts[0]);
    std::vector<double> cells;
    for (const std::vector<double>& column : table.columns)
      cells.insert(cells.end(), column.begin(), column.end());
    series.names = table.names;
    series.original = st::from_vector(cells, {table.columns.size(), table.columns[0].size()});
    split = st::from_vector(counts, {3});
    for (const std::string& note : table.notes) absl::PrintF("note: %s\n", note);
    absl::PrintF(
        "%d channels of %d rows, with %d cells missing: %d rows to train, %d to validate, %d to "
        "test\n",
        table.columns.size(), table.columns[0].size(),
        std::ranges::count_if(cells, [](double value) { return std::isnan(value); }), counts[0],
        counts[1], counts[2]);
  });
  series.original = from_rank_0(series.original, mesh);
  const std::vector<int64_t> counts = from_rank_0(split, mesh).to_vector<int64_t>();
  series.training = {0, counts[0]};
  series.validation = {counts[0], counts[0] + counts[1]};
  series.test = {series.validation.stop, series.validation.stop + counts[2]};

  const st::Tensor standard = series.original.clone();
  for (int64_t channel = 0; channel < standard.shape()[0]; ++channel) {
    const std::span values(standard.select(0, channel).data<double>(), standard.shape()[1]);
    std::vector<double> seen;
    std::ranges::copy_if(values.first(counts[0]), std::back_inserter(seen),
                         [](double value) { return !std::isnan(value); });
    const auto count = static_cast<double>(seen.size());
    double mean = seen[0];
    for (const double value : seen) mean += (value - seen[0]) / count;
    double deviation = 0;
    for (const double value : seen)
      deviation = std::hypot(deviation, (value - mean) / std::sqrt(count));
    series.means.push_back(mean);
    series.deviations.push_back(deviation > 0 ? deviation : 1);
    for (double& value : values) {
      series.has_gaps |= std::isnan(value);
      value = (value - mean) / series.deviations.back();
    }
  }
  series.values = standard.astype(dtype).to(mesh.device());
  return series;
}

st::Tensor Series::restored(const st::Tensor& standard) const {
  const st::Tensor result = standard.to(st::Device::cpu()).astype(st::DType::kFloat64);
  for (int64_t channel = 0; channel < channels(); ++channel) {
    for (double& value : std::span(result.select(0, channel).data<double>(), result.shape()[1]))
      value = value * deviations[channel] + means[channel];
  }
  return result;
}

st::ShardTensor windows_at(const st::Tensor& values, std::span<const int64_t> starts,
                           const st::ShardSpec& spec) {
  const st::ShardTensor windows = st::empty(spec, values.dtype());
  const st::Box box = spec.local_box();
  for (int64_t window = 0; window < box.shape[0]; ++window) {
    const int64_t start = starts[box.offset[0] + window];
    windows.local().select(0, window).copy_from(values.slice(1, start, start + box.shape[2]));
  }
  return windows;
}

std::vector<int64_t> window_starts(const char* part, Rows rows, int64_t length, int64_t stride) {
  if (rows.stop - rows.start < length) {
    fail_argument(
        "a window needs %d rows, and the %s part has %d; shorten it, change --split, or give more "
        "data",
        length, part, rows.stop - rows.start);
  }
  std::vector<int64_t> starts;
  for (int64_t start = rows.start; start + length <= rows.stop; start += stride)
    starts.push_back(start);
  return starts;
}

}  // namespace examples
