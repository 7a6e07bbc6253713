#pragma once

#include <optional>
#include <string>
#include <vector>

#include "examples/series/records.h"

namespace examples {

/// Where the table is in a file's text.
struct Layout {
  char separator = ',';
  /// One for each column, and empty where it has none.
  std::vector<std::string> names = {};
  /// By column: whether it has more numbers than text.
  std::vector<bool> is_numeric = {};
  /// Without titles, headers and footnotes. One may still have the wrong number of cells.
  std::vector<Record> rows = {};
};

/// It has no rows if no column has numbers.
Layout find_layout(std::string text, std::optional<char> separator);

}  // namespace examples
