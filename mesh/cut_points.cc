#include "shardtensor/mesh/cut_points.h"

#include <algorithm>

namespace shardtensor::internal {

int64_t CutPoints::piece_ending_after(int64_t position) const {
  int64_t low = 0;
  for (int64_t high = pieces_; low < high;) {
    const int64_t middle = low + (high - low) / 2;
    if ((*this)[middle + 1] > position) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return low;
}

bool operator==(const CutPoints& a, const CutPoints& b) {
  if (a.pieces_ != b.pieces_) return false;
  for (int64_t index = 1; index <= a.pieces_; ++index) {
    if (a[index] != b[index]) return false;
  }
  return true;
}

int64_t CutPoints::by_rule(int64_t index) const {
  if (index == pieces_) return extent_;
  if (axis_lengths_.empty()) return extent_ / pieces_ * index + std::min(index, extent_ % pieces_);
  int64_t start = 0;
  int64_t length = extent_;
  int64_t inner_pieces = pieces_;
  for (const int64_t parts : axis_lengths_) {
    inner_pieces /= parts;
    const int64_t part = ceil_div(length, parts);
    const int64_t before = std::min(index / inner_pieces % parts * part, length);
    start += before;
    length = std::min(part, length - before);
  }
  return start;
}

}  // namespace shardtensor::internal
