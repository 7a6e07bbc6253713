#include "examples/series/numbers.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_replace.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <string_view>

namespace examples {
namespace {

// Removes the marks between groups of three digits. It returns false if such a mark is anywhere
// else.
bool ungroup(std::string& number, char decimal) {
  const size_t first_digit = std::min(number.find_first_not_of("+-"), number.size());
  const size_t first_mark = number.find_first_of(decimal == '.' ? ", '" : ". '");
  if (first_mark == std::string::npos) return true;
  const char mark = number[first_mark];
  const size_t end = std::min(
      number.find_first_not_of(std::string("0123456789") + mark, first_digit), number.size());
  if (first_mark == first_digit || first_mark > first_digit + 3 || first_mark >= end ||
      number[first_digit] == '0' || (end - first_mark) % 4 != 0 || number.rfind(mark) >= end)
    return false;
  for (size_t at = first_mark; at < end; ++at) {
    if ((number[at] == mark) != ((at - first_mark) % 4 == 0)) return false;
  }
  std::erase(number, mark);
  return number.find(decimal == '.' ? ',' : '.') == std::string::npos;
}

}  // namespace

bool is_missing(const std::string& cell) {
  constexpr std::array<std::string_view, 17> kMarkers = {
      "",    "na", "n/a", "#n/a", "<na>", "nan", "-nan",    "null", "none",
      "nil", "-",  "--",  "–",    "—",    "?",   "missing", "\\n"};
  return cell == "." || std::ranges::count(kMarkers, absl::AsciiStrToLower(cell)) != 0;
}

std::optional<double> parse_number(const std::string& cell, char decimal) {
  std::string number = cell;
  if (!std::ranges::all_of(cell, absl::ascii_isascii)) {
    absl::StrReplaceAll({{"\u2212", "-"}, {"\u00a0", " "}, {"\u202f", " "}, {"\u2019", "'"}},
                        &number);
    absl::StripAsciiWhitespace(&number);
  }
  if (number.find_first_not_of("0123456789+-.,eE '") != std::string::npos ||
      !ungroup(number, decimal))
    return std::nullopt;
  std::ranges::replace(number, ',', '.');
  double value = 0;
  if (!absl::SimpleAtod(number, &value) || !std::isfinite(value)) return std::nullopt;
  return value;
}

}  // namespace examples
