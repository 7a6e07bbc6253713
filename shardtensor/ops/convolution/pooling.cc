#include <algorithm>

#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/convolution/separable_resample.h"
#include "shardtensor/ops/convolution/window_geometry.h"
#include "shardtensor/ops/resampling.h"

namespace shardtensor {

using namespace internal;

namespace {

enum class Divisor : uint8_t { kOne, kCells, kCellsAndPadding };

SeparableResample map_of(const WindowGeometry& geometry, const Shape& shape, int dim,
                         bool rounds_up, Divisor divisor) {
  const int64_t extent = shape[dim];
  if (extent == 0) throw_invalid_argument("dimension %d has nothing to pool", dim);
  if (const int64_t most = std::max(geometry.padding.before, geometry.padding.after);
      most > geometry.span() / 2)
    throw_invalid_argument("the padding %d is more than half of a window of %d", most,
                           geometry.span());
  const auto add_taps = [=](int64_t window, Taps& taps) {
    const auto [start, stop] = geometry.positions_for({window, window + 1});
    const int64_t first =
        start + ceil_div(std::max<int64_t>(-start, 0), geometry.dilation) * geometry.dilation;
    const int64_t count = divisor == Divisor::kOne ? 1
                          : divisor == Divisor::kCells
                              ? std::min(stop, extent) - first
                              : std::min(stop, extent + geometry.padding.after) - start;
    for (int64_t cell = first; cell < std::min(stop, extent); cell += geometry.dilation)
      taps.add(cell, 1 / static_cast<double>(count));
  };
  const int64_t results = geometry.count(shape, dim, rounds_up);
  const bool is_mean = divisor != Divisor::kOne && results == 1 && geometry.taps == extent &&
                       geometry.padding.before == 0;
  return {dim,
          results,
          [=](int64_t cut) { return geometry.first_from(cut); },
          [=](Range windows) { return geometry.positions_for(windows); },
          add_taps,
          is_mean};
}

std::vector<SeparableResample> maps_for(const ShardTensor& x, const Shape& kernel,
                                        const MaxPoolOptions& options, Divisor divisor) {
  const int leading = x.ndim() - kernel.size();
  if (kernel.empty() || kernel.size() > 3 || leading < 1 || leading > 2) {
    throw_invalid_argument(
        "the kernel %s has to have an extent for each of 1 to 3 dimensions, after those of the "
        "batch and the channels, as {2, 2} for images",
        to_string(kernel));
  }
  std::vector<SeparableResample> maps;
  for (const WindowGeometry& geometry :
       checked_geometries(kernel, options.stride.empty() ? kernel : options.stride, options.padding,
                          options.dilation)) {
    maps.push_back(map_of(geometry, x.shape(), leading + static_cast<int>(maps.size()),
                          options.ceil_mode, divisor));
  }
  return maps;
}

}  // namespace

ShardTensor max_pool(const ShardTensor& x, const Shape& kernel, const MaxPoolOptions& options) {
  const OperatorCall call("max_pool", x);
  return resample_separably(maps_for(x, kernel, options, Divisor::kOne), x, Merging::kLargest,
                            /*keeps_integers=*/true);
}

ShardTensor avg_pool(const ShardTensor& x, const Shape& kernel, const AvgPoolOptions& options) {
  const OperatorCall call("avg_pool", x);
  return resample_separably(
      maps_for(x, kernel, {options.stride, options.padding, {}, options.ceil_mode},
               options.count_include_pad ? Divisor::kCellsAndPadding : Divisor::kCells),
      x, Merging::kWeightedSum, /*keeps_integers=*/false);
}

}  // namespace shardtensor
