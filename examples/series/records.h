#pragma once

#include <cstdint>
#include <string>
#include <vector>

namespace examples {

/// One row of a CSV file, which quoted cells can spread over several lines.
struct Record {
  /// The line on which the record starts, counted from 1.
  int64_t line;
  /// The cells have lost their quotes and the space around them.
  std::vector<std::string> cells;
};

/// Splits text whose lines all end in "\n" into records, and leaves out blank lines and those that
/// start with "#". The separator ' ' stands for any run of spaces and tabs. A quote that is never
/// closed is an ordinary character.
std::vector<Record> split_records(std::string text, char separator);

}  // namespace examples
