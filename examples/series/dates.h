#pragma once

#include <array>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace examples {

/// A timestamp holds a year, a month, a day and the second of the day. Parts that a cell lacks are
/// 0.
using Timestamp = std::array<double, 4>;

/// A cell that may be a date, a time of day or both, before it is known which number is which.
class DateCell {
 public:
  explicit DateCell(const std::string& cell);

  /// Reads the cell's numbers in `order`, which has the letters y, m and d, as in "mdy", and is
  /// empty for a time alone. It returns nothing if that order gives no valid date.
  std::optional<Timestamp> read_as(std::string_view order) const;

 private:
  struct Field {
    double value;
    /// The count of digits is 0 for a month's name.
    size_t digits;
  };

  void take_time(std::string& text);

  std::vector<Field> fields_;
  std::optional<double> second_;
  bool has_other_words_ = false;
};

}  // namespace examples
