#include "shardtensor/base/shape.h"

#include <absl/strings/str_join.h>

#include <ostream>

#include "shardtensor/base/util/fail.h"

namespace shardtensor {

void Shape::fail_too_long(size_t count) {
  internal::fail_argument("Shape: %d dimensions exceed the limit of %d; merge some of them", count,
                          kMaxDims);
}

std::string to_string(const Shape& shape) { return "[" + absl::StrJoin(shape, ", ") + "]"; }

std::ostream& operator<<(std::ostream& out, const Shape& shape) { return out << to_string(shape); }

namespace internal {

void check_shape(const char* operation, const Shape& shape, int64_t item_bytes) {
  int64_t bytes = item_bytes;
  for (const int64_t extent : shape) {
    if (extent < 0) {
      fail_argument("%s: shape %s has a negative extent; extents are 0 or more", operation,
                    to_string(shape));
    }
    // Strides must fit even if another extent is 0.
    if (__builtin_mul_overflow(bytes, std::max<int64_t>(extent, 1), &bytes)) {
      fail_argument("%s: the size of shape %s overflows 64 bits; use a smaller shape", operation,
                    to_string(shape));
    }
  }
}

int normalize_dim(const char* operation, int dim, int ndim) {
  if (dim >= -ndim && dim < ndim) return dim < 0 ? dim + ndim : dim;
  const std::string remedy = ndim == 0 ? "a scalar has none to choose"
                                       : absl::StrFormat("use one from %d to %d", -ndim, ndim - 1);
  fail_argument("%s: dimension %d is out of range for a %d-dimensional tensor; %s", operation, dim,
                ndim, remedy);
}

}  // namespace internal
}  // namespace shardtensor
