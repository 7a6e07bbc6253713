#pragma once

// These functions convert arrays of texts from and to the layouts that NumPy and Zarr store.

#include <mutex>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardtensor/io/store.h"

namespace shardtensor::internal {

/// An array may have at most this many texts.
inline constexpr int64_t kMaxTextCount = 1 << 20;

/// Says how texts are stored.
struct TextLayout {
  enum class Kind : uint8_t {
    /// Their number comes first, and each follows its length, as numcodecs' vlen-utf8 has them.
    kVariable,
    /// Each is padded with zeros to `item_bytes`, as in NumPy's types S and U.
    kBytes,
    kUtf32
  };

  /// Returns the most bytes that `count` texts can take, if they are within the limits.
  int64_t most_bytes(int64_t count) const;
  bool is_over_limits(int64_t count) const;

  Kind kind = Kind::kVariable;
  int64_t item_bytes = 0;
  bool is_byte_swapped = false;
};

/// Returns the layout that a NumPy type such as "<U8" has, or nothing if it is not one of texts.
std::optional<TextLayout> text_layout_of(std::string_view npy_type);

/// Collects the texts of one array. An int64 array of their indices in the table then stands for
/// them, so that the code for numbers can put chunks together. Several threads may add to it.
class TextTable {
 public:
  /// The fill value gets the index 0.
  TextTable(TextLayout layout, std::string fill) : layout_(layout), texts_{std::move(fill)} {}

  const TextLayout& layout() const { return layout_; }
  const std::string& fill() const { return texts_[0]; }

  /// Adds `box` of a row-major array of `shape`, and writes the indices of those texts to `to`.
  void add(std::span<const std::byte> bytes, const Shape& shape, bool is_byte_swapped,
           const Box& box, const Region& to);
  /// Notes that the array has more text than it may, for `texts_at` to throw.
  void set_over_limits();
  std::vector<std::string> texts_at(std::span<const int64_t> indices) const;

 private:
  TextLayout layout_;
  std::mutex mutex_;
  std::vector<std::string> texts_;
  int64_t bytes_ = 0;
};

bool is_valid_utf8(const std::string& text);

/// Throws an error for which `cannot_be_tensor` holds, unless the texts are UTF-8 and within the
/// limits.
void check_texts(const std::vector<std::string>& texts);
[[noreturn]] void fail_too_much_text();

/// Reads a .npy file of the type S or U, or returns nothing if it has another type.
std::optional<TextArray> read_npy_texts(const ByteSource& file);

/// Returns texts in the layout `kVariable`.
std::string encode_variable_texts(const std::vector<std::string>& texts);

}  // namespace shardtensor::internal
