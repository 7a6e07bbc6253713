#pragma once

#include <cstdint>
#include <initializer_list>
#include <map>
#include <string>
#include <string_view>
#include <type_traits>
#include <utility>
#include <vector>

#include "shardtensor/base/scalar.h"

namespace shardtensor {

/// The value of an attribute in a file: a bool, a real number, a UTF-8 text, or a list of values.
class AttributeValue {
 public:
  /// Makes an empty list.
  AttributeValue() = default;

  // NOLINTBEGIN(google-explicit-constructor): values are written as they are, as in {"units", "K"}.
  template <typename T>
    requires std::is_arithmetic_v<T>
  AttributeValue(T number) : kind_(Kind::kNumber), number_(number) {}
  AttributeValue(const char* text) : kind_(Kind::kText), text_(text) {}
  AttributeValue(std::string_view text) : kind_(Kind::kText), text_(text) {}
  AttributeValue(std::string text) : kind_(Kind::kText), text_(std::move(text)) {}
  AttributeValue(std::initializer_list<AttributeValue> items) : items_(items) {}
  template <typename T>
  AttributeValue(const std::vector<T>& items) : items_(items.begin(), items.end()) {}
  // NOLINTEND(google-explicit-constructor)

  // The remaining members are for the library's own use.
  enum class Kind : uint8_t { kNumber, kText, kList };
  Kind kind() const { return kind_; }
  const Scalar& number() const { return number_; }
  const std::string& text() const { return text_; }
  const std::vector<AttributeValue>& items() const { return items_; }

 private:
  Kind kind_ = Kind::kList;
  Scalar number_;
  std::string text_;
  std::vector<AttributeValue> items_;
};

/// These are written as in `{{"units", "K"}, {"valid_range", {200, 350}}}`.
using Attributes = std::map<std::string, AttributeValue>;

}  // namespace shardtensor
