#include "shardtensor/tensor/npy_header.h"

#include <absl/strings/escaping.h>
#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <bit>
#include <charconv>
#include <numeric>
#include <set>

#include "shardtensor/base/util/fail.h"

namespace shardtensor::internal {
namespace {

constexpr std::string_view kMagic = "\x93NUMPY";
constexpr int64_t kLongestHeader = 1 << 20;
constexpr int64_t kHeaderAlignment = 64;
constexpr bool kIsLittleEndian = std::endian::native == std::endian::little;

// Returns NumPy's type code without its byte order, such as "f8".
std::string type_code(DType dtype) {
  constexpr std::string_view kLetters = "biufc";  // The letters are in the order of `Kind`.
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
        parse_npy_type(take("[") ? "a structured type" : quoted(), header_);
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
      take("L");  // Python 2 wrote long integers with this suffix.
      if (!take(",") && !rest_.starts_with(')')) fail_syntax(",");
    }
  }

  std::string_view rest_;
  NpyHeader header_;
};

}  // namespace

void parse_npy_type(std::string_view text, NpyHeader& header) {
  const std::string_view code = text.substr(text.find_first_of("<>|=") == 0 ? 1 : 0);
  header.is_byte_swapped = text.starts_with(kIsLittleEndian ? '>' : '<');
  for (int index = 0; index < kDTypeCount; ++index) {
    header.dtype = static_cast<DType>(index);
    if (header.dtype != DType::kBFloat16 && code == type_code(header.dtype)) return;
  }
  fail(ErrorCode::kIo,
       "holds elements that no dtype matches (%s); save booleans, or numbers of up to 64 bits",
       absl::CHexEscape(std::string(text.substr(0, 40))));
}

void fail_truncated(const std::string& part, int64_t needed, int64_t present) {
  fail(ErrorCode::kIo,
       "is truncated: %s needs %d bytes, but only %d are there; write or copy it again", part,
       needed, present);
}

NpyHeader read_npy_header(absl::FunctionRef<int64_t(char* data, int64_t bytes)> read) {
  const auto next = [&](int64_t bytes) {
    std::string text(bytes, '\0');
    const int64_t present = read(text.data(), bytes);
    if (present < bytes) fail_truncated("part of its header", bytes, present);
    return text;
  };
  std::string magic(kMagic.size(), '\0');
  magic.resize(read(magic.data(), std::ssize(magic)));
  if (magic.starts_with("PK"))
    fail(ErrorCode::kIo, "is a zip or .npz archive; extract the .npy from it");
  if (!kMagic.starts_with(magic))
    fail(ErrorCode::kIo, "is not a .npy file; write it with numpy.save");
  if (magic != kMagic) fail_truncated("its signature", kMagic.size(), std::ssize(magic));
  const int version = static_cast<unsigned char>(next(2)[0]);
  if (version < 1 || version > 3)
    fail(ErrorCode::kIo, "has format version %d; write version 1, 2 or 3", version);
  const std::string digits = next(version == 1 ? 2 : 4);
  const int64_t length = std::accumulate(
      digits.rbegin(), digits.rend(), int64_t{0},
      [](int64_t sum, char digit) { return sum * 256 + static_cast<unsigned char>(digit); });
  if (length > kLongestHeader)
    fail(ErrorCode::kIo, "has a damaged header of %d bytes; write it again", length);
  const NpyHeader header = Parser(next(length)).parse();
  check_shape("cannot be loaded", header.shape, item_size(header.dtype));
  return header;
}

std::string encode_npy_header(DType dtype, const Shape& shape) {
  const char native_order = kIsLittleEndian ? '<' : '>';
  std::string text = absl::StrFormat("{'descr': '%c%s', 'fortran_order': False, 'shape': (%s%s), }",
                                     item_size(dtype) == 1 ? '|' : native_order, type_code(dtype),
                                     absl::StrJoin(shape, ", "), shape.size() == 1 ? "," : "");
  const std::string prefix = std::string(kMagic) + '\1' + '\0';
  const size_t used = prefix.size() + 2 + text.size() + 1;
  text.append(-used % kHeaderAlignment, ' ').push_back('\n');
  return prefix + static_cast<char>(text.size() & 0xff) + static_cast<char>(text.size() >> 8) +
         text;
}

void normalize_elements(std::span<std::byte> bytes, DType dtype, bool is_byte_swapped) {
  const int64_t word = item_size(real_dtype(dtype));
  for (auto first = bytes.begin(); is_byte_swapped && first != bytes.end(); first += word)
    std::reverse(first, first + word);
  if (dtype == DType::kBool)
    std::ranges::replace_if(
        bytes, [](std::byte byte) { return byte != std::byte(); }, std::byte{1});
}

}  // namespace shardtensor::internal
