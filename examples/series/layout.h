#pragma once

#include <optional>
#include <string>
#include <vector>

#include "examples/series/records.h"

namespace examples {

/// Says where the table is in a file's text.
struct TableLayout {
  char separator = ',';
  /// There is one name for each column. It is empty if the header gives none.
  std::vector<std::string> names = {};
  /// This says for each column whether it has more numbers than text.
  std::vector<bool> is_numeric = {};
  /// The rows leave out titles, headers and footnotes. A row may still have the wrong number of
  /// cells.
  std::vector<Record> rows = {};
};

/// Finds the table in `text`, and its separator unless one is given. The result has no rows if no
/// column has numbers.
TableLayout find_layout(std::string text, std::optional<char> separator);

}  // namespace examples
