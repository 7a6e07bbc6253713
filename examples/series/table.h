#pragma once

#include <optional>
#include <string>
#include <vector>

namespace examples {

/// A series, with the oldest row first.
struct Table {
  std::vector<std::string> names;
  /// NaN where a cell is missing.
  std::vector<std::vector<double>> columns;
  /// What the user should know of how it was read.
  std::vector<std::string> notes;
};

struct CsvOptions {
  /// By default these two are found from the text.
  std::optional<char> separator = {};
  std::optional<char> decimal = {};
  /// Names, or positions from 1. By default, all that have numbers and are not the clock.
  std::vector<std::string> columns = {};
  /// The file's encoding, as iconv names it. UTF-8 and other extensions of ASCII need none.
  std::optional<std::string> encoding = {};
};

/// Throws, with the line and the cause, where a file is wrong or could be read in two ways.
Table read_csv(const std::string& path, const CsvOptions& options = {});

}  // namespace examples
