#include "shardtensor/io/formats/texts.h"

#include <algorithm>
#include <charconv>
#include <cstring>
#include <locale>

#include "shardtensor/base/strided/copy.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/planner/routes/chunk_grid.h"
#include "shardtensor/tensor/npy_header.h"

namespace shardtensor::internal {
namespace {

// This leaves room for `kMaxTextBytes` characters in UTF-32.
constexpr int64_t kMaxPaddedTextBytes = 4 * kMaxTextBytes;

const auto& utf8_converter() {
  return std::use_facet<std::codecvt<char32_t, char8_t, std::mbstate_t>>(std::locale::classic());
}

// If `stored` is not Unicode, the result is not UTF-8.
std::string utf8_of_utf32(std::string_view stored, bool is_byte_swapped) {
  std::u32string wide(stored.size() / sizeof(char32_t), 0);
  stored.copy(reinterpret_cast<char*>(wide.data()), stored.size());
  normalize_elements(std::as_writable_bytes(std::span(wide)), DType::kUInt32, is_byte_swapped);
  wide.resize(wide.find_last_not_of(U'\0') + 1);
  std::u8string text(sizeof(char32_t) * wide.size(), 0);
  const char32_t* used = wide.data();
  char8_t* filled = text.data();
  std::mbstate_t state = {};
  utf8_converter().out(state, wide.data(), wide.data() + wide.size(), used, text.data(),
                       text.data() + text.size(), filled);
  return used == wide.data() + wide.size() ? std::string(text.data(), filled) : "\xff";
}

std::vector<std::string_view> split_texts(const TextLayout& layout, std::string_view rest,
                                          int64_t count) {
  const auto take = [&](size_t length) {
    if (length > rest.size()) fail_io("ends within its %d texts; write or copy it again", count);
    const std::string_view taken = rest.substr(0, length);
    rest.remove_prefix(length);
    return taken;
  };
  const auto take_number = [&] {
    uint32_t number = 0;
    std::memcpy(&number, take(sizeof number).data(), sizeof number);
    return number;
  };
  const bool is_variable = layout.kind == TextLayout::Kind::kVariable;
  if (const int64_t stored = is_variable ? take_number() : count; stored != count)
    fail_io("has %d texts where %d belong; write or copy it again", stored, count);
  std::vector<std::string_view> texts;
  while (std::ssize(texts) < count)
    texts.push_back(take(is_variable ? take_number() : layout.item_bytes));
  if (!rest.empty())
    fail_io("has %d bytes after its %d texts; write or copy it again", rest.size(), count);
  return texts;
}

// Returns the text between the quotes that follow "descr" in a .npy header, or an empty view.
std::string_view npy_type_in(std::string_view header) {
  constexpr std::string_view kKey = "descr";
  const size_t key = header.find(kKey);
  if (key == std::string_view::npos) return {};
  const size_t quote = header.find_first_not_of(": ", key + kKey.size() + 1);
  if (quote == std::string_view::npos || (header[quote] != '\'' && header[quote] != '"')) return {};
  const size_t end = header.find(header[quote], quote + 1);
  return end == std::string_view::npos ? std::string_view()
                                       : header.substr(quote + 1, end - quote - 1);
}

}  // namespace

int64_t TextLayout::most_bytes(int64_t count) const {
  return kind == Kind::kVariable ? kMaxTextBytes + 4 * (count + 1) : item_bytes * count;
}

bool TextLayout::is_over_limits(int64_t count) const {
  return count > kMaxTextCount || (count > 0 && item_bytes > kMaxPaddedTextBytes / count);
}

std::optional<TextLayout> text_layout_of(std::string_view npy_type) {
  const std::string_view code = npy_type.substr(npy_type.find_first_of("<>|=") == 0 ? 1 : 0);
  if (!code.starts_with('U') && !code.starts_with('S')) return std::nullopt;
  uint32_t length = 0;
  const auto [end, error] = std::from_chars(code.data() + 1, code.data() + code.size(), length);
  if (error != std::errc() || end != code.data() + code.size()) return std::nullopt;
  if (code[0] == 'S') return TextLayout{.kind = TextLayout::Kind::kBytes, .item_bytes = length};
  return TextLayout{.kind = TextLayout::Kind::kUtf32,
                    .item_bytes = int64_t{4} * length,
                    .is_byte_swapped = npy_type[0] == '>'};
}

void TextTable::add(std::span<const std::byte> bytes, const Shape& shape, bool is_byte_swapped,
                    const Box& box, const Region& to) {
  const std::vector<std::string_view> stored = split_texts(
      layout_, {reinterpret_cast<const char*>(bytes.data()), bytes.size()}, shape.numel());
  std::vector<int64_t> indices(box.shape.numel());
  const std::lock_guard lock(mutex_);
  for (int64_t number = 0; number < std::ssize(indices) && bytes_ <= kMaxTextBytes; ++number) {
    std::string_view text = stored[ravel_index(whole(shape), unravel_index(box, number))];
    if (layout_.kind == TextLayout::Kind::kBytes)
      text = text.substr(0, text.find_last_not_of('\0') + 1);
    indices[number] = std::ssize(texts_);
    texts_.push_back(layout_.kind == TextLayout::Kind::kUtf32 ? utf8_of_utf32(text, is_byte_swapped)
                                                              : std::string(text));
    bytes_ += std::ssize(texts_.back());
  }
  copy(to, compact_region(indices.data(), DType::kInt64, box.shape));
}

void TextTable::set_over_limits() {
  const std::lock_guard lock(mutex_);
  bytes_ = kMaxTextBytes + 1;
}

std::vector<std::string> TextTable::texts_at(std::span<const int64_t> indices) const {
  if (bytes_ + std::ranges::count(indices, 0) * std::ssize(fill()) > kMaxTextBytes)
    fail_too_much_text();
  std::vector<std::string> texts;
  texts.reserve(indices.size());
  for (const int64_t index : indices) texts.push_back(texts_[index]);
  return texts;
}

bool is_valid_utf8(const std::string& text) {
  std::u32string wide(text.size(), 0);
  const auto* first = reinterpret_cast<const char8_t*>(text.data());
  const char8_t* used = first;
  char32_t* filled = nullptr;
  std::mbstate_t state = {};
  utf8_converter().in(state, first, first + text.size(), used, wide.data(),
                      wide.data() + wide.size(), filled);
  // Some standard libraries let surrogates pass.
  return used == first + text.size() &&
         std::ranges::none_of(wide, [](char32_t code) { return code >= 0xd800 && code <= 0xdfff; });
}

void fail_too_much_text() {
  fail_io("holds texts beyond the limits of %d texts and %d bytes; split it", kMaxTextCount,
          kMaxTextBytes);
}

void check_texts(const std::vector<std::string>& texts) {
  int64_t bytes = 0;
  for (const std::string& text : texts) bytes += std::ssize(text);
  if (std::ssize(texts) > kMaxTextCount || bytes > kMaxTextBytes) fail_too_much_text();
  if (!std::ranges::all_of(texts, is_valid_utf8))
    fail_io("holds texts that are not UTF-8; save them in that encoding, or as uint8");
}

std::optional<TextArray> read_npy_texts(const ByteSource& file) {
  std::string start(std::min<int64_t>(file.size(), 64 << 10), '\0');
  file.read(0, std::as_writable_bytes(std::span(start)));
  const std::string_view type = npy_type_in(start);
  const std::optional<TextLayout> layout = text_layout_of(type);
  if (!layout) return std::nullopt;
  // The header's parser knows only numbers, so it is shown the type uint8.
  std::string shown = start;
  const size_t offset = type.data() - start.data();
  shown.replace(offset, type.size() + 1,
                std::string("u1") + start[offset - 1] + std::string(type.size() - 2, ' '));
  int64_t used = 0;
  const NpyHeader header = read_npy_header([&](char* data, int64_t count) {
    count = static_cast<int64_t>(shown.copy(data, count, used));
    used += count;
    return count;
  });
  const int64_t count = header.shape.numel();
  if (layout->is_over_limits(count)) fail_too_much_text();
  if (file.size() - used < layout->most_bytes(count))
    fail_truncated("texts " + to_string(header.shape), layout->most_bytes(count),
                   file.size() - used);
  std::vector<std::byte> bytes(layout->most_bytes(count));
  file.read(used, bytes);
  if (file.checksum_term(0, 1) != 0) fail_overall_checksum();

  std::vector<int> order = reversed_order(header.shape.size());
  if (!header.is_column_major) std::ranges::reverse(order);
  const Shape stored = permuted(header.shape, order);
  std::vector<int64_t> indices(count);
  TextTable table(*layout, "");
  table.add(bytes, stored, layout->is_byte_swapped, whole(stored),
            permuted(compact_region(indices.data(), DType::kInt64, header.shape), order));
  return TextArray{{.name = "", .format = "NumPy", .shape = header.shape}, table.texts_at(indices)};
}

std::string encode_variable_texts(const std::vector<std::string>& texts) {
  std::string bytes;
  const auto append_number = [&](size_t value) {
    const auto number = static_cast<uint32_t>(value);
    bytes.append(reinterpret_cast<const char*>(&number), sizeof number);
  };
  append_number(texts.size());
  for (const std::string& text : texts) {
    append_number(text.size());
    bytes += text;
  }
  return bytes;
}

}  // namespace shardtensor::internal
