#include "shardtensor/base/box.h"

#include <absl/strings/str_format.h>

#include <algorithm>
#include <ostream>

namespace shardtensor {

std::string to_string(const Box& box) {
  std::string text = "[";
  for (int dim = 0; dim < box.offset.size(); ++dim) {
    absl::StrAppendFormat(&text, "%s%d:%d", dim == 0 ? "" : ", ", box.offset[dim],
                          box.offset[dim] + box.shape[dim]);
  }
  return text + "]";
}

std::ostream& operator<<(std::ostream& out, const Box& box) { return out << to_string(box); }

namespace internal {

Box whole(const Shape& shape) { return {Shape::filled(shape.size(), 0), shape}; }

Box intersect(const Box& a, const Box& b) {
  Box both = a;
  for (int dim = 0; dim < a.shape.size(); ++dim) {
    const int64_t stop = std::min(a.offset[dim] + a.shape[dim], b.offset[dim] + b.shape[dim]);
    both.offset[dim] = std::max(a.offset[dim], b.offset[dim]);
    both.shape[dim] = std::max<int64_t>(stop - both.offset[dim], 0);
  }
  return both;
}

Box relative_to(const Box& box, const Shape& origin) {
  Box moved = box;
  for (int dim = 0; dim < origin.size(); ++dim) moved.offset[dim] -= origin[dim];
  return moved;
}

Box part_of(const Box& box, int dim, int64_t parts, int64_t index) {
  const int64_t extent = box.shape[dim];
  const int64_t length = ceil_div(extent, parts);
  const int64_t start = std::min(index * length, extent);
  Box part = box;
  part.offset[dim] += start;
  part.shape[dim] = std::min(length, extent - start);
  return part;
}

int dim_to_split(const Shape& shape, int64_t parts) {
  for (int dim = 0; dim < shape.size(); ++dim) {
    if (shape[dim] % parts == 0 || shape[dim] >= 8 * parts) return dim;
  }
  return static_cast<int>(std::max_element(shape.begin(), shape.end()) - shape.begin());
}

}  // namespace internal
}  // namespace shardtensor
