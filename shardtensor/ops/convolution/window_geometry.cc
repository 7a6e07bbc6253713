#include "shardtensor/ops/convolution/window_geometry.h"

#include <algorithm>

#include "shardtensor/ops/arguments.h"

namespace shardtensor::internal {
namespace {

constexpr int64_t kLargestOption = int64_t{1} << 30;

}  // namespace

int64_t WindowGeometry::centre_of(int64_t window) const {
  const int64_t middle = (span() - 1 + padding.before - padding.after) / 2;
  return start_of(window) + std::clamp<int64_t>(middle, 0, span() - 1);
}

int64_t WindowGeometry::first_from(int64_t position) const {
  return ceil_div(std::max<int64_t>(position - centre_of(0), 0), stride);
}

int64_t WindowGeometry::count(const Shape& shape, int dim, bool rounds_up) const {
  const int64_t padded = shape[dim] + padding.before + padding.after;
  const int64_t slack = padded - span() + (rounds_up ? stride - 1 : 0);
  if (slack < 0) {
    throw_invalid_argument(
        "a kernel of %d with dilation %d spans %d cells, but dimension %d has %d, and %d with its "
        "padding",
        taps, dilation, span(), dim, shape[dim], padded);
  }
  const int64_t last = slack / stride;
  return rounds_up && start_of(last) >= shape[dim] ? last : last + 1;
}

Shape per_dimension(const char* what, const Shape& given, int dims, int64_t least) {
  if (given.size() > 1 && given.size() != dims)
    throw_invalid_argument("the %s %s has to have one entry, or one for each of %d dimensions",
                           what, to_string(given), dims);
  for (const int64_t value : given) {
    if (value < least || value > kLargestOption)
      throw_invalid_argument("the %s %s has to be from %d to 2^30", what, to_string(given), least);
  }
  return given.size() == dims ? given : Shape::filled(dims, given.empty() ? least : given[0]);
}

std::vector<WindowGeometry> checked_geometries(const Shape& taps, const Shape& stride,
                                               const PerDimension<int64_t>& padding,
                                               const Shape& dilation) {
  const int dims = taps.size();
  if (padding.size() > kMaxDims)
    throw_invalid_argument("the padding has %d entries", padding.size());
  Shape before;
  Shape after;
  for (const Sides<int64_t>& sides : padding) {
    before.push_back(sides.before);
    after.push_back(sides.after);
  }
  const Shape kernel = per_dimension("kernel", taps, dims, 1);
  const Shape steps = per_dimension("stride", stride, dims, 1);
  const Shape gaps = per_dimension("dilation", dilation, dims, 1);
  before = per_dimension("padding", before, dims, 0);
  after = per_dimension("padding", after, dims, 0);
  std::vector<WindowGeometry> geometries;
  geometries.reserve(dims);
  for (int dim = 0; dim < dims; ++dim)
    geometries.push_back({kernel[dim], steps[dim], gaps[dim], {before[dim], after[dim]}});
  return geometries;
}

void move_cuts(SpecBuilder& builder, int dim, int64_t extent,
               absl::FunctionRef<int64_t(int64_t)> fn) {
  std::vector<int64_t> lengths = builder.lengths[dim];
  int64_t cut = 0;
  int64_t previous = 0;
  for (int64_t& length : lengths) {
    cut += length;
    // Empty pieces at the ends stay empty.
    const int64_t moved = cut == builder.shape[dim] ? extent
                          : cut == 0                ? 0
                                                    : std::clamp(fn(cut), previous, extent);
    length = moved - previous;
    previous = moved;
  }
  builder.resize(dim, extent, std::move(lengths));
}

}  // namespace shardtensor::internal
