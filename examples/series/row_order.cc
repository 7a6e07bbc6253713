#include "examples/series/row_order.h"

#include <absl/strings/ascii.h>
#include <absl/strings/escaping.h>

#include <algorithm>
#include <cmath>

#include "examples/common/errors.h"
#include "examples/series/dates.h"
#include "examples/series/numbers.h"

namespace examples {
namespace {

// This list has an entry for each row, which is empty if the row has no date.
using Timestamps = std::vector<std::optional<Timestamp>>;

enum class Direction : uint8_t { kRising, kFalling, kNone };

struct Trend {
  Direction direction = Direction::kNone;
  /// This is the first row that goes against the direction of most others.
  size_t odd_row = 0;
};

// Finds whether timestamps rise or fall. A tenth of the steps may go the other way, as when clocks
// are put back. Dates with no year wrap round, so their first and last are not compared.
Trend trend_of(const Timestamps& timestamps, bool has_year) {
  std::vector<size_t> rises;
  std::vector<size_t> falls;
  std::optional<Timestamp> first;
  std::optional<Timestamp> last;
  for (size_t row = 0; row < timestamps.size(); ++row) {
    if (!timestamps[row]) continue;
    if (last && *last != *timestamps[row])
      (*last < *timestamps[row] ? rises : falls).push_back(row);
    last = timestamps[row];
    if (!first) first = last;
  }
  const bool mostly_falls = falls.size() > rises.size();
  const std::vector<size_t>& odd = mostly_falls ? rises : falls;
  const Direction direction = mostly_falls ? Direction::kFalling : Direction::kRising;
  if (odd.empty()) return {direction};
  const bool is_ordered = 10 * odd.size() <= rises.size() + falls.size() &&
                          (!has_year || (*last < *first) == mostly_falls);
  return {is_ordered ? direction : Direction::kNone, odd[0]};
}

struct DateReading {
  std::string_view order;
  Timestamps timestamps = {};
};

// Returns the orders of year, month and day that fit the most cells of a column, if they fit over
// half of its cells.
std::vector<DateReading> readings_of(const TableLayout& layout, size_t column) {
  std::vector<DateCell> cells;
  cells.reserve(layout.rows.size());
  for (const Record& row : layout.rows) cells.emplace_back(row.cells[column]);
  std::vector<DateReading> best;
  int64_t most = std::ssize(cells) / 2 + 1;
  for (const char* order : {"ymd", "mdy", "dmy", "ym", "my", "md", "dm", ""}) {
    DateReading reading = {order};
    for (const DateCell& cell : cells) reading.timestamps.push_back(cell.read_as(order));
    const int64_t fits =
        std::ranges::count(reading.timestamps, true, &std::optional<Timestamp>::has_value);
    if (fits > most) best.clear();
    if (fits >= most) best.push_back(std::move(reading));
    most = std::max(most, fits);
  }
  return best;
}

void add_times_of_day(Timestamps& dates, const Timestamps& times) {
  for (size_t row = 0; row < dates.size(); ++row) {
    if (dates[row] && times[row]) dates[row]->back() = times[row]->back();
  }
}

bool do_dates_fall(const TableLayout& layout, size_t column,
                   const std::vector<DateReading>& readings, const std::string& path) {
  const auto cell_at = [&](size_t row) {
    constexpr size_t kLongest = 60;
    return absl::StrFormat("line %d has \"%s\"", layout.rows[row].line,
                           absl::CHexEscape(layout.rows[row].cells[column].substr(0, kLongest)));
  };
  bool rises = false;
  bool falls = false;
  bool must_be_ordered = true;
  size_t odd_row = 0;
  for (const auto& [order, timestamps] : readings) {
    const bool has_year = order.find('y') != std::string_view::npos;
    const Trend trend = trend_of(timestamps, has_year);
    rises |= trend.direction == Direction::kRising;
    falls |= trend.direction == Direction::kFalling;
    must_be_ordered &= has_year;
    odd_row = std::max(odd_row, trend.odd_row);
  }
  if (rises && falls) {
    fail_argument(
        "\"%s\": %s and %s, so the dates are ambiguous: they rise or fall, by which number is the "
        "day; write them as 2024-12-31",
        path, cell_at(0), cell_at(layout.rows.size() - 1));
  }
  if (!rises && !falls && must_be_ordered) {
    fail_argument("\"%s\": %s, so the dates neither rise nor fall; sort the rows by date", path,
                  cell_at(odd_row));
  }
  return falls;
}

// Returns whether the numeric columns that give the time fall. They are one column, or a year and
// its parts. A column called "time" may also hold durations, so disorder is no error here.
bool do_numeric_times_fall(const TableLayout& layout) {
  const auto column_named = [&](std::string_view name) -> size_t {
    return std::ranges::find_if(
               layout.names,
               [&](const std::string& own) { return absl::AsciiStrToLower(own) == name; }) -
           layout.names.begin();
  };
  const auto has_numbers = [&](size_t column) {
    return column < layout.names.size() && layout.is_numeric[column];
  };
  std::vector<size_t> columns;
  for (const char* name :
       {"timestamp", "datetime", "year", "month", "date", "day", "hour", "time", "epoch", "step"}) {
    if (has_numbers(column_named(name)) && columns.size() < Timestamp().size())
      columns.push_back(column_named(name));
  }
  Timestamps timestamps;
  for (const Record& row : layout.rows) {
    std::optional<Timestamp>& timestamp = timestamps.emplace_back(Timestamp());
    for (size_t part = 0; part < columns.size() && timestamp; ++part) {
      const std::string& cell = row.cells[columns[part]];
      (*timestamp)[part] = parse_number(cell, '.').value_or(parse_number(cell, ',').value_or(NAN));
      if (std::isnan((*timestamp)[part])) timestamp.reset();
    }
  }
  return trend_of(timestamps, /*has_year=*/true).direction == Direction::kFalling;
}

}  // namespace

bool is_newest_first(const TableLayout& layout, const std::string& path) {
  // These are the readings of the first column of dates, and of the first column with times of day
  // alone.
  std::vector<DateReading> dates;
  std::vector<DateReading> times;
  size_t date_column = 0;
  for (size_t column = 0; column < layout.names.size(); ++column) {
    if (layout.is_numeric[column]) continue;
    std::vector<DateReading> readings = readings_of(layout, column);
    if (readings.empty()) continue;
    if (readings[0].order.empty()) {
      if (times.empty()) times = std::move(readings);
    } else if (dates.empty()) {
      dates = std::move(readings);
      date_column = column;
    }
  }
  if (dates.empty()) {
    return do_numeric_times_fall(layout) ||
           (!times.empty() &&
            trend_of(times[0].timestamps, /*has_year=*/false).direction == Direction::kFalling);
  }
  for (DateReading& reading : dates) {
    if (!times.empty()) add_times_of_day(reading.timestamps, times[0].timestamps);
  }
  return do_dates_fall(layout, date_column, dates, path);
}

}  // namespace examples
