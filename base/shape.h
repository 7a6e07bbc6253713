#pragma once

#include <algorithm>
#include <array>
#include <concepts>
#include <cstdint>
#include <cstring>
#include <initializer_list>
#include <iosfwd>
#include <string>
#include <type_traits>
#include <vector>

#include "shardtensor/base/export.h"

namespace shardtensor {

inline constexpr int kMaxDims = 16;

/// A shape holds up to `kMaxDims` integers, one per dimension. They may be extents, offsets or
/// strides.
class Shape {
 public:
  /// A `Value` accepts an integer of any type, so that `{values.size(), 3}` is a shape.
  struct Value {
    template <typename T>
      requires std::is_integral_v<T> || std::is_enum_v<T>
    Value(T integer)  // NOLINT(google-explicit-constructor)
        : value(static_cast<int64_t>(integer)) {}
    int64_t value;
  };

  Shape() noexcept { std::fill_n(values_.begin(), kUsualDims, 0); }
  Shape(std::initializer_list<Value> values) : Shape() { assign(values); }
  template <std::integral T>
  // NOLINTNEXTLINE(google-explicit-constructor): a vector serves wherever braces do.
  Shape(const std::vector<T>& values) : Shape() {
    assign(values);
  }

  // Boxes, regions and tensors are mostly shapes, so copying all 16 slots would be most of the
  // cost of a small operation.
  Shape(const Shape& other) noexcept { *this = other; }
  Shape& operator=(const Shape& other) noexcept {  // NOLINT(bugprone-unhandled-self-assignment)
    size_ = other.size_;
    copy_slot(other, 0);
    copy_slot(other, 1);
    copy_slot(other, 2);
    copy_slot(other, 3);
    if (size_ > kUsualDims) std::memmove(values_.data(), other.values_.data(), sizeof values_);
    return *this;
  }

  /// Returns a shape of `count` copies of `value`.
  static Shape filled(int count, int64_t value) {
    Shape shape;
    for (int dim = 0; dim < count; ++dim) shape.push_back(value);
    return shape;
  }

  int size() const { return size_; }
  bool empty() const { return size_ == 0; }
  int64_t& operator[](int dim) { return values_[static_cast<size_t>(dim)]; }
  const int64_t& operator[](int dim) const { return values_[static_cast<size_t>(dim)]; }
  int64_t* begin() { return values_.data(); }
  int64_t* end() { return begin() + size_; }
  const int64_t* begin() const { return values_.data(); }
  const int64_t* end() const { return begin() + size_; }

  void push_back(int64_t value) {
    if (size_ == kMaxDims) fail_too_long(kMaxDims + 1);
    (*this)[size_++] = value;
  }

  /// Returns the product of the extents, which is 1 if there are none.
  int64_t numel() const {
    int64_t product = 1;
    for (const int64_t extent : *this) product *= extent;
    return product;
  }

  friend bool operator==(const Shape& a, const Shape& b) {
    if (a.size_ != b.size_) return false;
    if (a.size_ > kUsualDims) return std::equal(a.begin(), a.end(), b.begin());
    return a[0] == b[0] && a[1] == b[1] && a[2] == b[2] && a[3] == b[3];
  }

 private:
  static constexpr int kUsualDims = 4;

  // Slots have usually just been written one at a time, and a processor stalls if it then reads
  // several at once. The empty statement keeps the compiler from merging these copies.
  void copy_slot(const Shape& other, size_t slot) {
    int64_t value = other.values_[slot];
    asm("" : "+r"(value));
    values_[slot] = value;
  }

  template <typename Range>
  void assign(const Range& values) {
    if (values.size() > kMaxDims) fail_too_long(values.size());
    for (const Value item : values) (*this)[size_++] = item.value;
  }
  [[noreturn]] static void fail_too_long(size_t count);

  int size_ = 0;
  // The slots from `size_` up to `kUsualDims` are 0, and the remaining ones are unset.
  std::array<int64_t, kMaxDims> values_;
};

/// Formats a shape as in "[4, 6]".
std::string to_string(const Shape& shape);
std::ostream& operator<<(std::ostream& out, const Shape& shape);

namespace internal {

/// Throws, naming `operation`, if an extent is negative or the size in bytes overflows.
SHARDTENSOR_EXPORT void check_shape(const char* operation, const Shape& shape,
                                    int64_t item_bytes = 1);

/// Maps a dimension in [-ndim, ndim) to [0, ndim). For any other it throws, naming `operation`.
int normalize_dim(const char* operation, int dim, int ndim);

/// Returns row-major strides in which the last dimension has the stride `unit`.
inline Shape compact_strides(const Shape& shape, int64_t unit = 1) {
  Shape strides = shape;
  for (int dim = shape.size() - 1; dim >= 0; --dim) {
    strides[dim] = unit;
    unit *= std::max<int64_t>(shape[dim], 1);
  }
  return strides;
}

/// Steps `index` to the next position of `shape` in row-major order. Returns false after the last.
inline bool advance(Shape& index, const Shape& shape) {
  for (int dim = index.size() - 1; dim >= 0; --dim) {
    if (++index[dim] < shape[dim]) return true;
    index[dim] = 0;
  }
  return false;
}

inline int64_t dot(const Shape& index, const Shape& strides) {
  int64_t sum = 0;
  for (int dim = 0; dim < index.size(); ++dim) sum += index[dim] * strides[dim];
  return sum;
}

inline int64_t ceil_div(int64_t total, int64_t parts) {
  return total / parts + (total % parts != 0 ? 1 : 0);
}

inline int64_t round_up(int64_t count, int64_t unit) { return ceil_div(count, unit) * unit; }

}  // namespace internal
}  // namespace shardtensor
