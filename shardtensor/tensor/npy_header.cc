#include "shardtensor/tensor/npy_header.h"

#include <absl/strings/escaping.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include <bit>
#include <charconv>
#include <set>

#include "shardtensor/base/fail.h"

namespace shardtensor::internal {
namespace {

constexpr bool kIsLittleEndian = std::endian::native == std::endian::little;

// NumPy's type code without its byte order, such as "f8".
std::string type_code(DType dtype) {
  constexpr std::string_view kLetters = "biufc";  // By kind.
  return kLetters[static_cast<size_t>(kind_of(dtype))] + std::to_string(item_size(dtype));
}

class Parser {
 public:
  explicit Parser(std::string_view text) : rest_(text) {}

  NpyHeader parse() {
    std::set<std::string_view> keys;
    expect("{");
    while (!take("}")) {
      const std::string_view key = quoted();
      expect(":");
      if (key == "descr") {
        read_type();
      } else if (key == "shape") {
        read_shape();
      } else if (key == "fortran_order") {
        header_.is_column_major = take("True");
        if (!header_.is_column_major) expect("False");
      } else {
        fail_syntax("'descr', 'fortran_order' or 'shape'");
      }
      keys.insert(key);
      take(",");
    }
    if (keys.size() != 3) fail_syntax("'descr', 'fortran_order' and 'shape'");
    return header_;
  }

 private:
  [[noreturn]] void fail_syntax(std::string_view wanted) const {
    fail(ErrorCode::kIo, "has a damaged header (expected %s at \"%s\"); write it again",
         std::string(wanted), absl::CHexEscape(std::string(rest_.substr(0, 20))));
  }

  bool take(std::string_view token) {
    rest_.remove_prefix(std::min(rest_.find_first_not_of(" \t\r\n"), rest_.size()));
    if (!rest_.starts_with(token)) return false;
    rest_.remove_prefix(token.size());
    return true;
  }

  void expect(std::string_view token) {
    if (!take(token)) fail_syntax(token);
  }

  std::string_view quoted() {
    const char quote = take("\"") ? '"' : '\'';
    if (quote == '\'') expect("'");
    const size_t end = rest_.find(quote);
    if (end == std::string_view::npos) fail_syntax("a closing quote");
    const std::string_view text = rest_.substr(0, end);
    rest_.remove_prefix(end + 1);
    return text;
  }

  void read_type() {
    const std::string_view descr = take("[") ? "a structured type" : quoted();
    const std::string_view code = descr.substr(descr.find_first_of("<>|=") == 0 ? 1 : 0);
    header_.is_byte_swapped = descr.starts_with(kIsLittleEndian ? '>' : '<');
    for (int index = 0; index < kDTypeCount; ++index) {
      header_.dtype = static_cast<DType>(index);
      if (header_.dtype != DType::kBFloat16 && code == type_code(header_.dtype)) return;
    }
    fail(ErrorCode::kIo,
         "holds elements that no dtype matches (%s); save booleans, or numbers of up to 64 bits",
         absl::CHexEscape(std::string(descr.substr(0, 40))));
  }

  void read_shape() {
    header_.shape = {};
    expect("(");
    while (!take(")")) {
      int64_t extent = -1;
      const auto [end, error] = std::from_chars(rest_.data(), rest_.data() + rest_.size(), extent);
      if (error != std::errc() || extent < 0) fail_syntax("an extent that fits 64 bits");
      if (header_.shape.size() == kMaxDims) {
        fail(ErrorCode::kIo, "has more than %d dimensions; reshape it", kMaxDims);
      }
      header_.shape.push_back(extent);
      rest_.remove_prefix(end - rest_.data());
      take("L");  // Python 2's long integers.
      if (!take(",") && !rest_.starts_with(')')) fail_syntax(",");
    }
  }

  std::string_view rest_;
  NpyHeader header_;
};

}  // namespace

NpyHeader parse_npy_header(std::string_view text) { return Parser(text).parse(); }

std::string format_npy_header(DType dtype, const Shape& shape) {
  const char native_order = kIsLittleEndian ? '<' : '>';
  return absl::StrFormat("{'descr': '%c%s', 'fortran_order': False, 'shape': (%s%s), }",
                         item_size(dtype) == 1 ? '|' : native_order, type_code(dtype),
                         absl::StrJoin(shape, ", "), shape.size() == 1 ? "," : "");
}

}  // namespace shardtensor::internal
