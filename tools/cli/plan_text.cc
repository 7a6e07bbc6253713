#include <absl/strings/str_cat.h>
#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include <algorithm>

#include "tools/cli/plan_report.h"

namespace shardtensor::tools {
namespace {

using internal::Layout;

constexpr int64_t kMaxLines = 32;
constexpr size_t kMaxDrawingWidth = 100;

std::string with_commas(int64_t number) {
  std::string text = std::to_string(number);
  for (auto at = std::ssize(text) - 3; at > 0; at -= 3) text.insert(at, ",");
  return text;
}

std::string count_of(int64_t messages, int64_t bytes) {
  return absl::StrFormat("%s message%s, %s bytes", with_commas(messages), messages == 1 ? "" : "s",
                         with_commas(bytes));
}

std::string list_boxes(const Layout& layout) {
  const internal::MeshTopology& topology = layout.topology();
  std::string text;
  for (int rank = 0; rank < std::min<int64_t>(topology.size(), kMaxLines); ++rank) {
    absl::StrAppendFormat(&text, "  rank %d: %s\n", rank,
                          to_string(layout.box_at(topology.coordinate_at(rank))));
  }
  if (topology.size() > kMaxLines) {
    absl::StrAppendFormat(&text, "  and %s more ranks\n", with_commas(topology.size() - kMaxLines));
  }
  return text;
}

// Returns a heading for each shard along a dimension, or one blank heading if there is no such
// dimension.
std::vector<std::string> headings(const Layout& layout, int dim) {
  if (dim < 0) return {""};
  std::vector<std::string> ranges(layout.pieces(dim));
  for (size_t piece = 0; piece < ranges.size(); ++piece) {
    ranges[piece] =
        absl::StrCat(layout.cut_points(dim)[piece], ":", layout.cut_points(dim)[piece + 1]);
  }
  return ranges;
}

// Draws a table of which ranks hold which shards. It returns nothing if two dimensions or a screen
// cannot show that.
std::string draw(const Layout& layout) {
  std::vector<int> dims;
  for (int dim = 0; dim < layout.ndim(); ++dim) {
    if (layout.ndim() <= 2 || layout.pieces(dim) > 1) dims.push_back(dim);
  }
  if (dims.empty() || dims.size() > 2 || layout.topology().size() > kMaxLines * 8) return "";
  const int down = dims[0];
  const int across = dims.size() == 2 ? dims[1] : -1;
  const std::vector<std::string> rows = headings(layout, down);
  const std::vector<std::string> columns = headings(layout, across);

  std::vector<std::string> cells(rows.size() * columns.size());
  for (int rank = 0; rank < layout.topology().size(); ++rank) {
    const internal::Coordinate place = layout.topology().coordinate_at(rank);
    std::string& cell = cells[layout.piece_at(down, place) * columns.size() +
                              (across < 0 ? 0 : layout.piece_at(across, place))];
    absl::StrAppend(&cell, cell.empty() ? "" : ",", rank);
  }
  const auto longest = [](const std::vector<std::string>& texts) {
    return static_cast<int>(std::ranges::max(texts, {}, &std::string::size).size());
  };
  const int margin = longest(rows) + 2;
  const int width = std::max(longest(cells), longest(columns));
  std::string rule = std::string(margin + 1, ' ') + '+';
  std::string text(margin + 1, ' ');
  for (const std::string& column : columns) {
    absl::StrAppend(&rule, std::string(width + 2, '-'), "+");
    absl::StrAppendFormat(&text, "  %-*s ", width, column);
  }
  if (rule.size() > kMaxDrawingWidth || std::ssize(rows) > kMaxLines) return "";
  text.erase(text.find_last_not_of(' ') + 1);
  absl::StrAppend(&text, text.empty() ? "" : "\n", rule, "\n");
  for (size_t row = 0; row < rows.size(); ++row) {
    absl::StrAppendFormat(&text, "%*s |", margin, rows[row]);
    for (size_t column = 0; column < columns.size(); ++column) {
      absl::StrAppendFormat(&text, " %-*s |", width, cells[row * columns.size() + column]);
    }
    absl::StrAppend(&text, "\n", rule, "\n");
  }
  if (layout.ndim() > 2) {
    absl::StrAppend(&text, "  (dimension ", absl::StrJoin(dims, " down, "),
                    across < 0 ? "" : " across", ")\n");
  }
  return text;
}

std::string show_holders(const char* title, const Layout& layout) {
  const std::string drawing = draw(layout);
  return absl::StrFormat("%s %s, ranks hold:\n%s\n", title, to_string(layout.placements()),
                         drawing.empty() ? list_boxes(layout) : drawing);
}

}  // namespace

std::string to_text(const PlanReport& report) {
  std::string text = absl::StrFormat(
      "%s %s on a mesh of %s ranks\n\n%s%s", to_string(report.dtype),
      to_string(report.source.shape()), internal::grid_text(report.source.topology().shape()),
      show_holders("From", report.source), show_holders("To", report.target));
  int number = 0;
  for (const PlanReport::Step& step : report.steps) {
    absl::StrAppendFormat(&text, "Step %d: %s (%s)\n", ++number, step.description,
                          count_of(step.messages, step.bytes));
    for (int64_t index = 0; index < std::min(std::ssize(step.listed), kMaxLines); ++index) {
      const PlanReport::Message& message = step.listed[index];
      absl::StrAppendFormat(&text, "  %d -> %d  %s  %s bytes\n", message.from, message.to,
                            to_string(message.box), with_commas(message.bytes));
    }
    if (std::ssize(step.listed) > kMaxLines) absl::StrAppend(&text, "  and more\n");
  }
  const auto text_of = [](const PlanReport::Count& count) {
    return count_of(count.messages, count.bytes);
  };
  std::vector<std::string> algorithms;
  for (const PlanReport::Step& step : report.steps) {
    if (std::ranges::count(algorithms, step.algorithm) == 0) algorithms.push_back(step.algorithm);
  }
  absl::StrAppendFormat(&text, "\nAlgorithm on %s: %s\nTotal: %s\n", to_string(report.backend),
                        absl::StrJoin(algorithms, " and "), text_of(report.total()));
  if (report.ranks_per_host > 1) {
    absl::StrAppendFormat(&text, "  within hosts of %s ranks: %s\n  between hosts: %s\n",
                          with_commas(report.ranks_per_host), text_of(report.within_hosts),
                          text_of(report.between_hosts));
  }
  absl::StrAppendFormat(&text,
                        "Most messages from one rank: %s\nPeak memory of a rank: at most %s bytes, "
                        "with %s for its parts before and after\n",
                        with_commas(report.most_messages_sent), with_commas(report.peak_bytes),
                        with_commas(report.tensor_bytes));
  return text;
}

}  // namespace shardtensor::tools
