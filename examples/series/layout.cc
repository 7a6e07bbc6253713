#include "examples/series/layout.h"

#include <absl/strings/ascii.h>

#include <algorithm>
#include <array>
#include <map>

#include "examples/series/numbers.h"

namespace examples {
namespace {

// These counts cover one record's cells in the numeric columns.
struct CellCounts {
  size_t numbers = 0;
  size_t texts = 0;
  size_t columns = 0;
};

CellCounts count_cells(const Record& record, const std::vector<bool>& is_numeric) {
  CellCounts counts;
  for (size_t column = 0; column < is_numeric.size(); ++column) {
    if (!is_numeric[column]) continue;
    ++counts.columns;
    if (column >= record.cells.size() || is_missing(record.cells[column])) continue;
    ++(is_number(record.cells[column]) ? counts.numbers : counts.texts);
  }
  return counts;
}

// Returns the commonest number of cells among the records that have a number.
size_t width_of(const std::vector<Record>& records) {
  std::map<size_t, int64_t> counts = {{0, 0}};
  for (const Record& record : records)
    counts[record.cells.size()] += std::ranges::any_of(record.cells, is_number) ? 1 : 0;
  return std::ranges::max_element(counts, {}, &decltype(counts)::value_type::second)->first;
}

std::vector<bool> numeric_columns(const std::vector<Record>& records, size_t width) {
  std::vector<bool> is_numeric(width);
  for (size_t column = 0; column < width; ++column) {
    int64_t numbers = 0;
    int64_t texts = 0;
    for (const Record& record : records) {
      if (record.cells.size() != width || is_missing(record.cells[column])) continue;
      // Text above the first number is a header.
      if (is_number(record.cells[column])) {
        ++numbers;
      } else if (numbers > 0) {
        ++texts;
      }
    }
    is_numeric[column] = numbers > texts;
  }
  return is_numeric;
}

bool has_digit(const std::string& cell) { return std::ranges::any_of(cell, absl::ascii_isdigit); }

// Columns may be numbered, as pandas does it, or named by numbers under a name for the dates.
bool is_numbered_header(const Record& record, const Record& next) {
  const std::vector<std::string>& cells = record.cells;
  const bool has_label = !is_number(cells[0]);
  if (has_label && !is_missing(cells[0]) && !has_digit(cells[0]) && has_digit(next.cells[0]))
    return std::all_of(cells.begin() + 1, cells.end(), is_number) && cells.size() > 2;
  for (size_t column = has_label ? 1 : 0; column < cells.size(); ++column) {
    if (cells[column] != std::to_string(column - (has_label ? 1 : 0))) return false;
  }
  return cells.size() > 2;
}

bool is_summary(const Record& record) {
  constexpr std::array<std::string_view, 9> kLabels = {
      "total", "totals", "grand total", "subtotal", "sum", "mean", "average", "min", "max"};
  std::string label = absl::AsciiStrToLower(record.cells[0]);
  if (label.ends_with(':')) label.pop_back();
  return std::ranges::count(kLabels, label) != 0;
}

// Counts the lines that have both a digit and `letter`.
int64_t lines_with(std::string_view text, char letter) {
  int64_t count = 0;
  bool is_counted = false;
  bool has_letter = false;
  for (const char next : text) {
    is_counted |= absl::ascii_isdigit(next);
    has_letter |= next == letter;
    if (next != '\n') continue;
    count += is_counted && has_letter ? 1 : 0;
    is_counted = has_letter = false;
  }
  return count;
}

TableLayout layout_with(const std::string& text, char separator) {
  std::vector<Record> records = split_records(text, separator);
  const size_t width = width_of(records);
  TableLayout layout = {separator, {}, numeric_columns(records, width)};
  const auto counts_of = [&](const Record& record) {
    return count_cells(record, layout.is_numeric);
  };
  const auto has_data = [&](const Record& record) { return counts_of(record).numbers > 0; };
  const auto is_header = [&](const Record& record) {
    const CellCounts cells = counts_of(record);
    return record.cells.size() + 1 >= width && cells.texts > 0 && 2 * cells.texts >= cells.columns;
  };
  const auto is_full = [&](const Record& record) {
    return record.cells.size() == width && counts_of(record).numbers == counts_of(record).columns;
  };
  const auto filled = [](const Record& record) {
    return record.cells.size() - std::ranges::count(record.cells, "");
  };
  if (std::ranges::count(layout.is_numeric, true) == 0) return layout;

  // The header is the first of the fullest text rows above the numbers.
  auto first = std::ranges::find_if(records, is_full);
  auto header = records.end();
  for (auto next = records.begin(); next != first; ++next) {
    if (is_header(*next) && (header == records.end() || filled(*next) >= filled(*header) + 2 ||
                             (filled(*header) == 1 && next->cells.size() >= header->cells.size() &&
                              (filled(*next) > 1 || width == 1))))
      header = next;
  }
  const auto top = std::ranges::find_if(records, [&](const Record& record) {
    return record.cells.size() == width && has_data(record);
  });
  if (header == records.end() && records.end() - top > 1 && is_numbered_header(top[0], top[1]))
    header = top;
  const bool has_header = header != records.end();
  if (has_header) layout.names = header->cells;
  const std::vector<std::string> header_cells = layout.names;
  // R names all columns but the first, and some programs end only the rows with a separator.
  if (layout.names.size() + 1 == width &&
      std::ranges::any_of(first, records.end(),
                          [](const Record& row) { return !row.cells.back().empty(); }))
    layout.names.insert(layout.names.begin(), "");
  layout.names.resize(width);

  first = !has_header ? top : std::find_if(header + 1, records.end(), [&](const Record& record) {
    const bool has_units =
        counts_of(record).texts > 0 ||
        (std::ranges::count(record.cells, "-") > 0 && !has_digit(record.cells[0]));
    return has_data(record) || !has_units;
  });
  const auto is_dated = [&](const Record& record) {
    return record.cells.size() == width && has_digit(record.cells[0]) && !layout.is_numeric[0] &&
           std::ranges::count_if(record.cells[0], absl::ascii_isalpha) <=
               std::ranges::count_if(first->cells[0], absl::ascii_isalpha);
  };
  const auto is_footnote = [&](const Record& record) {
    return is_summary(record) || (!has_data(record) && !is_dated(record) &&
                                  (record.cells.size() != width || filled(record) <= 1) &&
                                  !(width == 1 && is_missing(record.cells[0])));
  };
  auto last = records.end();
  while (last != first && is_footnote(last[-1])) --last;
  // Where every column has numbers, a row of empty cells is a step that was missed.
  const bool has_labels = std::ranges::count(layout.is_numeric, false) != 0;
  for (; first != last; ++first) {
    if (first->cells == header_cells || (filled(*first) == 0 && has_labels)) continue;
    layout.rows.push_back(std::move(*first));
  }
  return layout;
}

}  // namespace

TableLayout find_layout(std::string text, std::optional<char> separator) {
  text += '\n';
  // Excel takes a first line such as "sep=;" to name the separator.
  if (text.starts_with("sep=") && text.size() > 5 && text[5] == '\n') {
    separator = separator.value_or(text[4]);
    text.erase(0, 5);
  }
  if (separator) return layout_with(text, *separator);
  // Commas and spaces come last, since numbers and dates have them too.
  for (const char candidate : {'\t', ';', '|', ',', ' '}) {
    if (lines_with(text, candidate) <= lines_with(text, '\n') / 2) continue;
    TableLayout layout = layout_with(text, candidate);
    if (layout.names.size() > 1 && !layout.rows.empty()) return layout;
  }
  return layout_with(text, ',');
}

}  // namespace examples
