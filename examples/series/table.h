#pragma once

#include <optional>
#include <string>
#include <vector>

namespace examples {

/// A series, with the oldest row first.
struct Table {
  std::vector<std::string> names;
  /// A value is NaN where its cell is missing.
  std::vector<std::vector<double>> columns;
  /// The notes tell the user how the file was read.
  std::vector<std::string> notes;
};

struct CsvOptions {
  /// By default the separator and the decimal mark are found from the text.
  std::optional<char> separator = {};
  std::optional<char> decimal = {};
  /// The columns to read are given by name, or by position from 1. By default they are all the
  /// columns of numbers that do not give the time.
  std::vector<std::string> columns = {};
  /// This is the file's encoding, as iconv names it. UTF-8 and other extensions of ASCII need none.
  std::optional<std::string> encoding = {};
};

/// Reads a CSV file. If the file is wrong or could be read in two ways, the error gives the line
/// and the cause.
Table read_csv(const std::string& path, const CsvOptions& options = {});

}  // namespace examples
