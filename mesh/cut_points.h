#pragma once

#include <cstdint>

#include "shardtensor/base/shape.h"

namespace shardtensor::internal {

/// The positions at which a dimension is cut: piece i is [points[i], points[i + 1]). They come from
/// a list that the caller keeps alive, or from a rule.
class CutPoints {
 public:
  CutPoints(const int64_t* list, int64_t pieces) : list_(list), pieces_(pieces) {}
  /// Cuts as DTensor does: each axis in turn cuts what it is given into parts of ceil(length /
  /// parts).
  static CutPoints by_default(int64_t extent, const Shape& axis_lengths) {
    return {extent, axis_lengths.numel(), axis_lengths};
  }
  static CutPoints balanced(int64_t extent, int64_t pieces) { return {extent, pieces, {}}; }

  int64_t pieces() const { return pieces_; }
  int64_t operator[](int64_t index) const {
    return list_ != nullptr ? list_[index] : by_rule(index);
  }

  /// Returns the first piece that ends after `position`, or `pieces()` if none does.
  int64_t piece_ending_after(int64_t position) const;

  friend bool operator==(const CutPoints& a, const CutPoints& b);

 private:
  CutPoints(int64_t extent, int64_t pieces, const Shape& axis_lengths)
      : pieces_(pieces), extent_(extent), axis_lengths_(axis_lengths) {}

  int64_t by_rule(int64_t index) const;

  const int64_t* list_ = nullptr;
  int64_t pieces_;
  int64_t extent_ = 0;
  Shape axis_lengths_;  // This is empty for balanced cuts.
};

}  // namespace shardtensor::internal
