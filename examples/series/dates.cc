#include "examples/series/dates.h"

#include <absl/strings/ascii.h>
#include <absl/strings/numbers.h>
#include <absl/strings/str_split.h>

#include <algorithm>
#include <cmath>

namespace examples {
namespace {

constexpr const char* kDigits = "0123456789";
constexpr const char* kLetters = "abcdefghijklmnopqrstuvwxyz";

// Returns the position, counted from 1, of the name that `word` equals or abbreviates to at least
// three letters. It returns 0 if there is none.
int position_among(const std::string& word, std::initializer_list<std::string_view> names) {
  const auto* found = std::ranges::find_if(
      names, [&](std::string_view name) { return word.size() >= 3 && name.starts_with(word); });
  return found == names.end() ? 0 : static_cast<int>(found - names.begin()) + 1;
}

int month_named(const std::string& word) {
  return position_among(word, {"january", "february", "march", "april", "may", "june", "july",
                               "august", "september", "october", "november", "december"});
}

// These words are parts of dates, but say nothing of their order.
bool is_filler(const std::string& word) {
  constexpr std::array<std::string_view, 6> kWords = {"t", "at", "st", "nd", "rd", "th"};
  return std::ranges::count(kWords, word) != 0 ||
         position_among(word, {"monday", "tuesday", "wednesday", "thursday", "friday", "saturday",
                               "sunday"}) != 0;
}

double number_or_zero(absl::string_view text) {
  double value = 0;
  return absl::SimpleAtod(text, &value) && std::isfinite(value) ? value : 0;
}

}  // namespace

DateCell::DateCell(const std::string& cell) {
  std::string text = absl::AsciiStrToLower(cell);
  take_time(text);
  for (size_t at = 0; at < text.size();) {
    const bool is_digit = absl::ascii_isdigit(text[at]);
    const size_t end =
        std::min(text.find_first_not_of(is_digit ? kDigits : kLetters, at), text.size());
    const std::string word = text.substr(at, end - at);
    at = std::max(end, at + 1);
    if (is_digit && word.size() == 8 && fields_.empty()) {
      fields_ = {{number_or_zero(word.substr(0, 4)), 4},
                 {number_or_zero(word.substr(4, 2)), 2},
                 {number_or_zero(word.substr(6)), 2}};
    } else if (is_digit) {
      fields_.push_back({number_or_zero(word), word.size()});
    } else if (const int month = month_named(word); month != 0) {
      fields_.push_back({static_cast<double>(month), 0});
    } else if (!word.empty() && !is_filler(word)) {
      has_other_words_ = true;
    }
  }
}

// Parses the time of day in `text`, and removes it from there. A time zone is dropped with it,
// since zones move few rows past others.
void DateCell::take_time(std::string& text) {
  const size_t colon = text.find(':');
  if (colon == std::string::npos || colon == 0 || !absl::ascii_isdigit(text[colon - 1])) return;
  const size_t start = text.find_last_not_of(kDigits, colon - 1) + 1;
  size_t end = std::min(text.find_first_not_of("0123456789:.", colon), text.size());
  std::vector<std::string> parts = absl::StrSplit(text.substr(start, end - start), ':');
  parts.resize(3);
  double hour = number_or_zero(parts[0]);
  const absl::string_view rest = absl::StripAsciiWhitespace(absl::string_view(text).substr(end));
  const std::string half = std::string(rest.substr(0, 2));
  if (half == "am" || half == "a.") hour = std::fmod(hour, 12);
  if (half == "pm" || half == "p.") hour = std::fmod(hour, 12) + 12;
  second_ = 3600 * hour + 60 * number_or_zero(parts[1]) + number_or_zero(parts[2]);
  // The date follows the time in "10:00 12/31/2024", and so does the year in C's "Dec 31 10:00
  // 2024".
  const size_t last_word = text.rfind(' ');
  const bool has_more = last_word != std::string::npos && last_word >= end &&
                        absl::ascii_isdigit(text[last_word + 1]);
  if (start > 0 || !has_more) end = has_more ? last_word : text.size();
  text.erase(start, end - start);
}

std::optional<Timestamp> DateCell::read_as(std::string_view order) const {
  // POSIX puts the years 69 to 99 in the twentieth century.
  constexpr double kFirstShortYear = 69;
  if (order.size() != fields_.size() || (order.empty() && !second_)) return std::nullopt;
  const bool has_full_year = std::ranges::count(fields_, 4, &Field::digits) != 0;
  // Beside a four-digit year, other words are part of a date, as in "Q4 2024". Without one, they
  // make the cell a label.
  if (has_other_words_ && !has_full_year) return std::nullopt;
  Timestamp timestamp = {0, 0, 0, second_.value_or(0)};
  for (size_t index = 0; index < order.size(); ++index) {
    const auto [value, digits] = fields_[index];
    if (order[index] == 'y') {
      if (digits != (has_full_year ? 4 : 2)) return std::nullopt;
      timestamp[0] = has_full_year ? value : value + (value < kFirstShortYear ? 2000 : 1900);
    } else if (order[index] == 'd') {
      if (digits == 0 || value < 1 || value > 31) return std::nullopt;
      timestamp[2] = value;
    } else {
      // If the only other number is a four-digit year, this one may also be a quarter, a week or a
      // day of that year.
      if (value < 1 || value > (has_full_year && order.size() == 2 ? 366 : 12)) return std::nullopt;
      timestamp[1] = value;
    }
  }
  return timestamp;
}

}  // namespace examples
