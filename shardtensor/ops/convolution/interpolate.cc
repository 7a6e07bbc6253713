#include <algorithm>
#include <cmath>
#include <optional>

#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/convolution/separable_resample.h"
#include "shardtensor/ops/resampling.h"

namespace shardtensor {

using namespace internal;
using enum Interpolation;

namespace {

__extension__ using Wide = __int128;

constexpr double kLargestExtent = 0x1p52;

// This is Keys's cubic convolution kernel, with PyTorch's slope at 1.
double cubic(double distance) {
  constexpr double kSlope = -0.75;
  if (distance <= 1) return ((kSlope + 2) * distance - (kSlope + 3)) * distance * distance + 1;
  return kSlope * (((distance - 5) * distance + 8) * distance - 4);
}

// Describes the interpolation from `cells` to `results` along one dimension.
struct LineInterpolation {
  // Returns where a result lies among the cells.
  double place_of(int64_t result) const {
    const auto index = static_cast<double>(result);
    if (aligns_corners)
      return results > 1 ? index * static_cast<double>(cells - 1) / static_cast<double>(results - 1)
                         : 0;
    const double place =
        (index + 0.5) / factor.value_or(static_cast<double>(results) / static_cast<double>(cells)) -
        0.5;
    return mode == kLinear ? std::max(place, 0.0) : place;
  }

  int64_t cell_before(int64_t result) const {
    if (mode != kNearest) return static_cast<int64_t>(std::floor(place_of(result)));
    // A factor such as 1.1 stands for the decimal, which the double may just exceed.
    return factor ? static_cast<int64_t>(static_cast<double>(result) / *factor * (1 + 0x1p-50))
                  : static_cast<int64_t>(Wide{result} * cells / results);
  }

  // Returns the offsets of a result's taps from `cell_before`.
  Range offsets() const {
    return mode == kNearest ? Range{0, 1} : mode == kLinear ? Range{0, 2} : Range{-1, 3};
  }
  int64_t clamped(int64_t cell) const { return std::clamp<int64_t>(cell, 0, cells - 1); }

  Range positions_for(Range some) const {
    return {clamped(cell_before(some.begin) + offsets().begin),
            clamped(cell_before(some.end - 1) + offsets().end - 1) + 1};
  }

  void add_taps(int64_t result, Taps& taps) const {
    const int64_t base = cell_before(result);
    if (mode == kNearest) return taps.add(clamped(base), 1);
    const double fraction = place_of(result) - static_cast<double>(base);
    for (int64_t offset = offsets().begin; offset < offsets().end; ++offset) {
      const double distance = std::abs(fraction - static_cast<double>(offset));
      taps.add(clamped(base + offset), mode == kLinear ? 1 - distance : cubic(distance));
    }
  }

  Interpolation mode;
  bool aligns_corners;
  int64_t cells;
  int64_t results = 0;
  std::optional<double> factor = {};
};

void check_options(const InterpolateOptions& options, int dims) {
  if (dims < 1 || dims > 3)
    throw_invalid_argument("the input has to be [batch, channels, 1 to 3 dimensions of space]");
  if (options.size.empty() == options.scale_factor.empty())
    throw_invalid_argument("give either a size or a scale factor");
  const int64_t entries = options.size.size() + std::ssize(options.scale_factor);
  if (entries != 1 && entries != dims)
    throw_invalid_argument("the size or scale factor has %d entries, for %d dimensions of space",
                           entries, dims);
  if (options.mode > kBicubic)
    throw_invalid_argument("%d is not a mode", static_cast<int>(options.mode));
  if (options.mode == kBicubic && dims != 2)
    throw_invalid_argument("bicubic is for 2 dimensions of space, not %d", dims);
  if (options.mode == kNearest && options.align_corners)
    throw_invalid_argument("align_corners is not for nearest");
}

LineInterpolation line_interpolation(const InterpolateOptions& options, const Shape& shape,
                                     int dim) {
  LineInterpolation line = {options.mode, options.align_corners, shape[dim]};
  const int entry = options.size.size() + options.scale_factor.size() == 1 ? 0 : dim - 2;
  if (options.size.empty()) line.factor = options.scale_factor[entry];
  const double results = line.factor ? std::floor(static_cast<double>(shape[dim]) * *line.factor)
                                     : static_cast<double>(options.size[entry]);
  if (shape[dim] == 0 || !(results >= 1 && results <= kLargestExtent))
    throw_invalid_argument("dimension %d cannot go from %d cells to %g", dim, shape[dim], results);
  line.results = static_cast<int64_t>(results);
  return line;
}

}  // namespace

ShardTensor interpolate(const ShardTensor& x, const InterpolateOptions& options) {
  const OperatorCall call("interpolate", x);
  check_options(options, x.ndim() - 2);
  std::vector<SeparableResample> maps;
  for (int dim = 2; dim < x.ndim(); ++dim) {
    const LineInterpolation line = line_interpolation(options, x.shape(), dim);
    // As in PyTorch, only the linear mode ignores a factor that leaves the extent as it is.
    if (line.results == line.cells && (options.mode == kLinear || line.factor.value_or(1) == 1))
      continue;
    maps.push_back({dim, line.results,
                    [=](int64_t cut) {
                      return static_cast<int64_t>((Wide{cut} * line.results + line.cells - 1) /
                                                  line.cells);
                    },
                    [=](Range results) { return line.positions_for(results); },
                    [=](int64_t result, Taps& taps) { line.add_taps(result, taps); }});
  }
  return resample_separably(std::move(maps), x, Merging::kWeightedSum, options.mode == kNearest);
}

}  // namespace shardtensor
