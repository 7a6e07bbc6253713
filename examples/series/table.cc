#include "examples/series/table.h"

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "examples/common/errors.h"
#include "examples/series/layout.h"
#include "examples/series/numbers.h"
#include "examples/series/row_order.h"
#include "examples/series/text.h"

namespace examples {
namespace {

// Quotes and escapes a text, so that it is safe to print on a terminal.
std::string in_quotes(const std::string& text) {
  constexpr size_t kLongest = 60;
  return '"' + absl::Utf8SafeCEscape(valid_utf8(text.substr(0, kLongest))) + '"';
}

class CsvReader {
 public:
  CsvReader(const std::string& path, const CsvOptions& options)
      : path_(path),
        options_(options),
        layout_(find_layout(read_text(path, options.encoding), options.separator)) {}

  Table read() {
    if (layout_.rows.empty())
      fail_argument(
          "\"%s\" has no column of numbers; check --separator, and take units out of the cells",
          path_);
    join_split_decimals();
    check_widths();
    Table table;
    table.notes.push_back(absl::StrFormat("the values are on lines %d to %d",
                                          layout_.rows.front().line, layout_.rows.back().line));
    if (std::ranges::all_of(layout_.names, &std::string::empty))
      table.notes.emplace_back("no header was found");
    if (layout_.names.size() == 1) keep_blank_lines(table.notes);
    const std::vector<size_t> columns =
        options_.columns.empty() ? default_columns(table.notes) : named_columns();
    const char decimal = options_.decimal ? *options_.decimal : find_decimal(columns);
    if (is_newest_first(layout_, path_)) {
      std::ranges::reverse(layout_.rows);
      table.notes.emplace_back("the dates fall, so the rows are taken from the last to the first");
    }
    for (const size_t column : columns) {
      table.names.push_back(name_of(column));
      std::vector<double>& values = table.columns.emplace_back();
      for (const Record& row : layout_.rows) values.push_back(value_at(row, column, decimal));
    }
    return table;
  }

 private:
  std::string name_of(size_t column) const {
    return layout_.names[column].empty() ? "column " + std::to_string(column + 1)
                                         : layout_.names[column];
  }

  std::string cell_text(const Record& row, size_t column) const {
    return absl::StrFormat("line %d has %s under %s", row.line, in_quotes(row.cells[column]),
                           in_quotes(name_of(column)));
  }

  // One column with decimal commas looks like two of whole numbers.
  void join_split_decimals() {
    const auto could_be_one = [](const Record& row) {
      return row.cells.size() == 1 ||
             (row.cells.size() == 2 && is_number(row.cells[0] + "," + row.cells[1]));
    };
    if (options_.separator || options_.decimal == '.' || layout_.separator != ',' ||
        layout_.names.size() != 2 || !layout_.names[0].empty() ||
        !std::ranges::all_of(layout_.rows, could_be_one))
      return;
    if (!options_.decimal) {
      fail_argument(
          "\"%s\": line %d has %s, which is one number or two; pass --decimal , or --separator ,",
          path_, layout_.rows[0].line, in_quotes(absl::StrJoin(layout_.rows[0].cells, ",")));
    }
    for (Record& row : layout_.rows) row.cells = {absl::StrJoin(row.cells, ",")};
    layout_.names = {layout_.names[1]};
    layout_.is_numeric = {true};
  }

  void check_widths() {
    const size_t width = layout_.names.size();
    for (Record& row : layout_.rows) {
      while (row.cells.size() > width && row.cells.back().empty()) row.cells.pop_back();
      if (row.cells.size() == width) continue;
      fail_argument(
          "\"%s\": line %d has %d cells, where most have %d; mend it, or check --separator", path_,
          row.line, row.cells.size(), width);
    }
  }

  // In a file of one column, a missing cell is saved as a blank line, unless the file is
  // double-spaced.
  void keep_blank_lines(std::vector<std::string>& notes) {
    const auto are_adjacent = [](const Record& a, const Record& b) { return b.line == a.line + 1; };
    if (std::ranges::adjacent_find(layout_.rows, are_adjacent) == layout_.rows.end()) return;
    std::vector<Record> rows;
    for (const Record& row : layout_.rows) {
      while (!rows.empty() && !are_adjacent(rows.back(), row))
        rows.push_back({rows.back().line + 1, {""}});
      rows.push_back(row);
    }
    if (rows.size() != layout_.rows.size())
      notes.emplace_back("lines with no value count as missing cells");
    layout_.rows = std::move(rows);
  }

  bool is_time_column(size_t column) const {
    constexpr std::array<std::string_view, 17> kNames = {
        "t",   "time", "timestamp", "date",  "datetime", "epoch", "step",   "index",     "id",
        "row", "#",    "year",      "month", "day",      "hour",  "minute", "unnamed: 0"};
    const std::string name = absl::AsciiStrToLower(layout_.names[column]);
    const bool is_known = std::ranges::count(kNames, name) != 0;
    // "T" may be a temperature.
    if (is_known && name.size() > 1) return true;
    if (column != 0 || !(is_known || name.empty() || name.starts_with("time"))) return false;
    double before = -HUGE_VAL;
    return std::ranges::all_of(layout_.rows, [&](const Record& row) {
      const double value =
          parse_number(row.cells[0], '.').value_or(parse_number(row.cells[0], ',').value_or(NAN));
      return std::exchange(before, value) < value;
    });
  }

  std::vector<size_t> default_columns(std::vector<std::string>& notes) const {
    const auto numeric = std::ranges::count(layout_.is_numeric, true);
    std::vector<size_t> columns;
    std::vector<std::string> left_out;
    for (size_t column = 0; column < layout_.names.size(); ++column) {
      if (layout_.is_numeric[column] && (numeric == 1 || !is_time_column(column))) {
        columns.push_back(column);
      } else if (layout_.is_numeric[column] || !layout_.names[column].empty()) {
        left_out.push_back(in_quotes(name_of(column)));
      }
    }
    if (columns.empty())
      fail_argument("\"%s\" has numbers only in columns of times; name others with --columns",
                    path_);
    if (!left_out.empty())
      notes.push_back("left out, as times or text: " + absl::StrJoin(left_out, ", "));
    return columns;
  }

  std::vector<size_t> named_columns() const {
    const std::vector<std::string>& names = layout_.names;
    std::vector<size_t> columns;
    for (const std::string& wanted : options_.columns) {
      size_t column = std::ranges::find(names, wanted) - names.begin();
      if (size_t position = 0; column == names.size() && absl::SimpleAtoi(wanted, &position))
        column = position - 1;
      if (column >= names.size()) {
        fail_argument("\"%s\" has no column %s; it has %s", path_, in_quotes(wanted),
                      absl::StrJoin(names, ", ", [](std::string* out, const std::string& name) {
                        *out += in_quotes(name);
                      }));
      }
      columns.push_back(column);
    }
    return columns;
  }

  char find_decimal(const std::vector<size_t>& columns) const {
    // These describe the first cell that needs a decimal point, the first that needs a decimal
    // comma, and the first that has a different value under each.
    std::array<std::string, 3> examples;
    for (const Record& row : layout_.rows) {
      for (const size_t column : columns) {
        const std::optional<double> with_point = parse_number(row.cells[column], '.');
        std::optional<double> with_comma = parse_number(row.cells[column], ',');
        if (with_point == with_comma) continue;
        // If commas separate the cells, a point is a decimal point.
        if (with_point && layout_.separator == ',' &&
            row.cells[column].find(',') == std::string::npos)
          with_comma.reset();
        std::string& example = examples[!with_comma ? 0 : !with_point ? 1 : 2];
        if (example.empty()) example = cell_text(row, column);
      }
    }
    const auto& [point, comma, either] = examples;
    if (!point.empty() && !comma.empty())
      fail_argument("\"%s\" mixes decimal marks: %s, and %s; use one", path_, point, comma);
    if (!comma.empty()) return ',';
    if (!point.empty() || either.empty()) return '.';
    fail_argument(
        "\"%s\": %s, whose mark sets off either decimals or thousands; pass --decimal . or "
        "--decimal ,",
        path_, either);
  }

  double value_at(const Record& row, size_t column, char decimal) const {
    if (const std::optional<double> value = parse_number(row.cells[column], decimal)) return *value;
    if (is_missing(row.cells[column])) return NAN;
    fail_argument(
        "\"%s\": %s, which is not a finite number with the decimal mark \"%c\"; mend it, or leave "
        "the cell empty",
        path_, cell_text(row, column), decimal);
  }

  const std::string& path_;
  const CsvOptions& options_;
  TableLayout layout_;
};

}  // namespace

Table read_csv(const std::string& path, const CsvOptions& options) {
  return CsvReader(path, options).read();
}

}  // namespace examples
