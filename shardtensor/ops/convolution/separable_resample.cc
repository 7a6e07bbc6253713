#include "shardtensor/ops/convolution/separable_resample.h"

#include <algorithm>
#include <optional>

#include "shardtensor/core/align.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/core/window_fetcher.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/convolution/window_geometry.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/reductions.h"

namespace shardtensor::internal {
namespace {

constexpr int64_t kMostTapsPerTile = 1 << 18;

// The taps of one tile after another. Neighbouring tiles mostly have the same.
class TileTaps {
 public:
  TileTaps(const SeparableResample& map, const ShardTensor& like, bool are_transposed)
      : map_(map), like_(like), are_transposed_(are_transposed) {}

  const Resampler& of(const WindowFetcher::Tile& tile) {
    const Range results = range_of(tile.global, map_.dim);
    if (resampler_ && results == results_) return *resampler_;
    results_ = results;
    const Range positions = range_of(tile.positions, map_.dim);
    Taps taps;
    for (int64_t result = results.begin; result < results.end; ++result) {
      map_.add_taps(result, taps);
      taps.end_result();
    }
    for (int64_t& source : taps.sources) source -= positions.begin;
    if (are_transposed_) taps = taps.transposed(positions.length());
    return resampler_.emplace(taps, map_.dim, like_.dtype(), like_.device());
  }

 private:
  const SeparableResample& map_;
  const ShardTensor& like_;
  bool are_transposed_;
  Range results_;
  std::optional<Resampler> resampler_;
};

// One map, between two specs.
struct Stage {
  ShardTensor forward(const ShardTensor& x) const {
    ShardTensor y = allocate(operation(), result, x.dtype());
    const WindowFetcher windows = make_windows();
    const WindowFetcher::FetchedWindow cells = windows.fetch(x.local());
    TileTaps taps(map, x, /*are_transposed=*/false);
    for_each_tile(windows, x.dtype(), [&](const WindowFetcher::Tile& tile) {
      const Tensor out = y.local().slice(tile.local);
      const Tensor in = cells.read(tile.positions);
      merging == Merging::kLargest ? taps.of(tile).pick(out, in) : taps.of(tile).weigh(out, in);
    });
    return y;
  }

  // The largest taps are found again, which takes less memory than their indices would.
  ShardTensor backward(const ShardTensor& gradient, const ShardTensor& x) const {
    const Tensor part = aligned(gradient, result).local();
    const WindowFetcher windows = make_windows();
    const auto cells =
        merging == Merging::kLargest ? std::optional(windows.fetch(x.local())) : std::nullopt;
    TileTaps taps(map, gradient, /*are_transposed=*/false);
    TileTaps reversed(map, gradient, /*are_transposed=*/true);
    const auto room = [&](const Box& box, DType dtype) {
      return Tensor::empty(box.shape, dtype, part.device());
    };
    return wrap(input, windows.sum(part.dtype(), [&](const WindowFetcher::FetchedWindow& sums) {
      for_each_tile(windows, part.dtype(), [&](const WindowFetcher::Tile& tile) {
        const Tensor terms = room(tile.positions, part.dtype());
        if (cells) {
          const Tensor choices = room(tile.local, DType::kInt64);
          taps.of(tile).pick(room(tile.local, part.dtype()), cells->read(tile.positions), choices);
          reversed.of(tile).route(terms, part.slice(tile.local), choices);
        } else {
          reversed.of(tile).weigh(terms, part.slice(tile.local));
        }
        sums.add(tile, terms);
      });
    }));
  }

  WindowFetcher make_windows() const {
    std::vector<ReceptiveField> receptive_fields(input.shape().size());
    receptive_fields[map.dim].positions_for = [this](Range results) {
      const Range positions = map.positions_for(results);
      const int64_t extent = input.shape()[map.dim];
      return Range{std::clamp<int64_t>(positions.begin, 0, extent),
                   std::clamp<int64_t>(positions.end, 0, extent)};
    };
    receptive_fields[map.dim].longest =
        ceil_div(kMostTapsPerTile, map.positions_for({0, 1}).length());
    return {input, result, std::move(receptive_fields)};
  }

  void for_each_tile(const WindowFetcher& windows, DType dtype,
                     absl::FunctionRef<void(const WindowFetcher::Tile&)> fn) const {
    windows.for_each_tile((2 + ceil_div(input.shape()[map.dim], map.extent)) * item_size(dtype), 1,
                          fn);
  }

  SeparableResample map;
  Merging merging;
  ShardSpec input;
  ShardSpec result;
};

ShardTensor mapped(const ShardTensor& x, const SeparableResample& map, Merging merging) {
  SpecBuilder builder(x.spec());
  move_cuts(builder, map.dim, map.extent, map.cut_for);
  const Stage stage = {map, merging, x.spec(), builder.spec()};
  return record(stage.forward(x), {x}, {merging == Merging::kLargest ? x : ShardTensor()},
                [stage](const BackwardContext& from, int) {
                  return stage.backward(from.gradient(), from.saved[0]);
                });
}

}  // namespace

ShardTensor resample_separably(std::vector<SeparableResample> maps, const ShardTensor& x,
                               Merging merging, bool keeps_integers) {
  const DType dtype = keeps_integers ? x.dtype() : inexact_dtype(x.dtype());
  if (is_complex(dtype) || (dtype == DType::kUInt64 && merging == Merging::kLargest))
    throw_invalid_argument("it is not defined for %s", to_string(dtype));
  if (maps.empty()) return astype(x, dtype);
  ShardTensor y = converted_to(placed_as(x, resolved_spec(x)),
                               is_inexact(dtype) ? at_least_single(dtype) : DType::kInt64);
  // What shrinks with no exchange does so first. Otherwise the last dimension, which is the slowest
  // to map, goes where the tensor is smallest. But the first maximum in row-major order is that of
  // the first row that has one.
  const auto turn_of = [&](const SeparableResample& map) {
    if (merging == Merging::kLargest || map.extent >= x.shape()[map.dim]) return kMaxDims - map.dim;
    return map.dim - (y.spec().layout().pieces(map.dim) == 1 ? 2 : 1) * kMaxDims;
  };
  std::ranges::sort(maps, {}, turn_of);
  for (const SeparableResample& map : maps) {
    y = map.is_mean ? mean(y, map.dim, {.keepdims = true})
                    : mapped(placed_as(y, resolved_spec(y)), map, merging);
  }
  y = placed_as(y, resolved_spec(y));
  return converted_to(y, dtype);
}

}  // namespace shardtensor::internal
