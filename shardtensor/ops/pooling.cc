#include <algorithm>

#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/line_map.h"
#include "shardtensor/ops/resampling.h"
#include "shardtensor/ops/sliding.h"

namespace shardtensor {

using namespace internal;

namespace {

enum class Divisor : uint8_t { kOne, kCells, kCellsAndPadding };

LineMap map_of(const Slide& slide, const Shape& shape, int dim, bool rounds_up, Divisor divisor) {
  const int64_t extent = shape[dim];
  if (extent == 0) reject("dimension %d has nothing to pool", dim);
  if (const int64_t most = std::max(slide.padding.before, slide.padding.after);
      most > slide.span() / 2)
    reject("the padding %d is more than half of a window of %d", most, slide.span());
  const auto add_taps = [=](int64_t window, Taps& taps) {
    const auto [start, stop] = slide.positions_for({window, window + 1});
    const int64_t first =
        start + ceil_div(std::max<int64_t>(-start, 0), slide.dilation) * slide.dilation;
    const int64_t count = divisor == Divisor::kOne ? 1
                          : divisor == Divisor::kCells
                              ? std::min(stop, extent) - first
                              : std::min(stop, extent + slide.padding.after) - start;
    for (int64_t cell = first; cell < std::min(stop, extent); cell += slide.dilation)
      taps.add(cell, 1 / static_cast<double>(count));
  };
  const int64_t results = slide.count(shape, dim, rounds_up);
  const bool is_mean =
      divisor != Divisor::kOne && results == 1 && slide.taps == extent && slide.padding.before == 0;
  return {dim,
          results,
          [=](int64_t cut) { return slide.first_from(cut); },
          [=](Range windows) { return slide.positions_for(windows); },
          add_taps,
          is_mean};
}

std::vector<LineMap> maps_for(const ShardTensor& x, const Shape& kernel,
                              const MaxPoolOptions& options, Divisor divisor) {
  const int leading = x.ndim() - kernel.size();
  if (kernel.empty() || kernel.size() > 3 || leading < 1 || leading > 2) {
    reject(
        "the kernel %s has to have an extent for each of 1 to 3 dimensions, after those of the "
        "batch and the channels, as {2, 2} for images",
        to_string(kernel));
  }
  std::vector<LineMap> maps;
  for (const Slide& slide : checked_slides(kernel, options.stride.empty() ? kernel : options.stride,
                                           options.padding, options.dilation)) {
    maps.push_back(map_of(slide, x.shape(), leading + static_cast<int>(maps.size()),
                          options.ceil_mode, divisor));
  }
  return maps;
}

}  // namespace

ShardTensor max_pool(const ShardTensor& x, const Shape& kernel, const MaxPoolOptions& options) {
  const OperatorCall call("max_pool", x);
  return mapped_by(maps_for(x, kernel, options, Divisor::kOne), x, Merging::kLargest,
                   /*keeps_integers=*/true);
}

ShardTensor avg_pool(const ShardTensor& x, const Shape& kernel, const AvgPoolOptions& options) {
  const OperatorCall call("avg_pool", x);
  return mapped_by(
      maps_for(x, kernel, {options.stride, options.padding, {}, options.ceil_mode},
               options.count_include_pad ? Divisor::kCellsAndPadding : Divisor::kCells),
      x, Merging::kWeightedSum, /*keeps_integers=*/false);
}

}  // namespace shardtensor
