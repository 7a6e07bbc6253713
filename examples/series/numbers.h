#pragma once

#include <optional>
#include <string>

namespace examples {

/// Returns whether a cell is empty, or has a marker such as "NA" or "null".
bool is_missing(const std::string& cell);

/// Parses a finite number whose decimal mark is `decimal`, which is '.' or ','. The other of those
/// two, a space or an apostrophe may set off its thousands.
std::optional<double> parse_number(const std::string& cell, char decimal);

inline bool is_number(const std::string& cell) {
  return parse_number(cell, '.') || parse_number(cell, ',');
}

}  // namespace examples
