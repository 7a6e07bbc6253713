#include "shardtensor/ops/convolution/separable_resample.h"

#include <algorithm>
#include <optional>

#include "shardtensor/core/align.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/core/window_fetcher.h"
#include "shardtensor/kernels/elementwise.h"
#include "shardtensor/kernels/rows.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/convolution/window_geometry.h"
#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/reductions.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {
namespace {

constexpr int64_t kMostTapsPerTile = 1 << 18;

// Computes the taps of one tile after another. It keeps the last ones, since neighbouring tiles
// mostly have the same.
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

// Sets each element of `out` to that of `in` at the same place, but at its index in `choices` along
// `dim`. A negative index gives 0.
void take_along(const Tensor& out, const Tensor& in, int dim, const Tensor& choices) {
  using enum Function;
  constexpr DType kIndex = DType::kInt64;
  if (in.numel() == 0) return out.fill(0);
  const Shape strides = compact_strides(in.shape());
  const Tensor places = applied(kMaximum, kIndex, {choices, 0});
  apply(kMultiply, kIndex, places, {places, strides[dim]});
  apply(kAdd, kIndex, places,
        {places, indices(out.shape(), 0, with_extent(strides, dim, 0), out.device())});
  const Tensor taken = Tensor::empty({out.numel()}, out.dtype(), out.device());
  take_rows(taken, reshaped(contiguous(in), {in.numel()}), 0,
            places.to(Device::cpu()).to_vector<int64_t>());
  apply(kWhere, out.dtype(), out,
        {applied(kLess, kIndex, {choices, 0}), 0, reshaped(taken, out.shape())});
}

// A stage resamples one dimension, from one spec to another.
struct Stage {
  ShardTensor forward(const ShardTensor& given) const {
    const ShardTensor x = reshard_if_needed(given, input);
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

  // Returns, for each result, the element of `values` at the place of the largest tap of `x`.
  ShardTensor gather_at_largest(const ShardTensor& values, const ShardTensor& x) const {
    ShardTensor y = allocate(operation(), result, values.dtype());
    const WindowFetcher windows = make_windows();
    const WindowFetcher::FetchedWindow cells = windows.fetch(x.local());
    const WindowFetcher::FetchedWindow sources =
        windows.fetch(reshard_if_needed(values, input).local());
    TileTaps taps(map, x, /*are_transposed=*/false);
    for_each_tile(windows, x.dtype(), [&](const WindowFetcher::Tile& tile) {
      const Tensor out = y.local().slice(tile.local);
      const Tensor choices = Tensor::empty(out.shape(), DType::kInt64, out.device());
      taps.of(tile).pick(out, cells.read(tile.positions), choices);
      take_along(out, sources.read(tile.positions), map.dim, choices);
    });
    return y;
  }

  // The largest taps are found again, which takes less memory than their indices would.
  ShardTensor backward(const ShardTensor& gradient, const ShardTensor& x) const {
    const Tensor part = reshard_if_needed(gradient, result).local();
    const WindowFetcher windows = make_windows();
    const auto cells =
        merging == Merging::kLargest ? std::optional(windows.fetch(x.local())) : std::nullopt;
    TileTaps taps(map, gradient, /*are_transposed=*/false);
    TileTaps reversed(map, gradient, /*are_transposed=*/true);
    const auto scratch = [&](const Box& box, DType dtype) {
      return Tensor::empty(box.shape, dtype, part.device());
    };
    return wrap(input, windows.sum(part.dtype(), [&](const WindowFetcher::FetchedWindow& sums) {
      for_each_tile(windows, part.dtype(), [&](const WindowFetcher::Tile& tile) {
        const Tensor terms = scratch(tile.positions, part.dtype());
        if (cells) {
          const Tensor choices = scratch(tile.local, DType::kInt64);
          taps.of(tile).pick(scratch(tile.local, part.dtype()), cells->read(tile.positions),
                             choices);
          reversed.of(tile).route(terms, part.slice(tile.local), choices);
        } else {
          reversed.of(tile).weigh(terms, part.slice(tile.local));
        }
        sums.add(tile, terms);
      });
    }));
  }

  // The taps of the first and last results stand for the options that made them.
  uint64_t hash() const {
    Taps taps;
    for (const int64_t index : {int64_t{0}, map.extent - 1}) map.add_taps(index, taps);
    return hash_of("Stage", map.dim, map.extent, merging, taps.sources, taps.weights);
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

// This primitive runs a stage as a linear map of its first input, or the adjoint of that. For the
// largest taps, the second input is the tensor that they are the largest of, and has no derivative.
class LinearResample final : public Primitive {
 public:
  LinearResample(Stage stage, bool is_adjoint)
      : stage_(std::move(stage)), is_adjoint_(is_adjoint) {}

  uint64_t hash() const override { return hash_of("LinearResample", stage_, is_adjoint_); }

  Tensors evaluate(Inputs inputs) const override {
    if (is_adjoint_) return {stage_.backward(inputs[0], inputs[1])};
    return {inputs[1].defined() ? stage_.gather_at_largest(inputs[0], inputs[1])
                                : stage_.forward(inputs[0])};
  }

  bool saves_input(int input, WantedInputs /*wanted*/) const override { return input == 1; }

  Tensors vjp(const BackwardContext& context) const override {
    return {dispatch(LinearResample(stage_, !is_adjoint_),
                     std::array{context.gradient(), context.inputs[1]}),
            {}};
  }
  Tensors jvp(const ForwardContext& context) const override {
    return context.dispatch_on(std::array{context.tangent(), context.inputs[1]});
  }

 private:
  Stage stage_;
  bool is_adjoint_;
};

class LargestTaps final : public Primitive {
 public:
  explicit LargestTaps(Stage stage) : stage_(std::move(stage)) {}

  uint64_t hash() const override { return hash_of("LargestTaps", stage_); }
  Tensors evaluate(Inputs inputs) const override { return {stage_.forward(inputs[0])}; }
  bool saves_input(int /*input*/, WantedInputs /*wanted*/) const override { return true; }

  Tensors vjp(const BackwardContext& context) const override {
    return {dispatch(LinearResample(stage_, /*is_adjoint=*/true),
                     std::array{context.gradient(), detached(context.inputs[0])})};
  }
  Tensors jvp(const ForwardContext& context) const override {
    return {dispatch(LinearResample(stage_, /*is_adjoint=*/false),
                     std::array{context.tangent(), detached(context.inputs[0])})};
  }

 private:
  Stage stage_;
};

ShardTensor mapped(const ShardTensor& x, const SeparableResample& map, Merging merging) {
  SpecBuilder builder(x.spec());
  move_cuts(builder, map.dim, map.extent, map.cut_for);
  const Stage stage = {map, merging, x.spec(), builder.spec()};
  if (merging == Merging::kLargest) return dispatch(LargestTaps(stage), x);
  return dispatch(LinearResample(stage, /*is_adjoint=*/false), std::array{x, ShardTensor()});
}

}  // namespace

ShardTensor resample_separably(std::vector<SeparableResample> maps, const ShardTensor& x,
                               Merging merging, bool keeps_integers) {
  const DType dtype = keeps_integers ? x.dtype() : inexact_dtype(x.dtype());
  if (is_complex(dtype) || (dtype == DType::kUInt64 && merging == Merging::kLargest))
    throw_invalid_argument("it is not defined for %s", to_string(dtype));
  if (maps.empty()) return astype(x, dtype);
  ShardTensor y = converted_to(reduced_if_partial(x),
                               is_inexact(dtype) ? at_least_single(dtype) : DType::kInt64);
  // Dimensions that shrink without communication go first. Otherwise the last dimension, which is
  // the slowest to map, goes where the tensor is smallest. But the first maximum in row-major order
  // is that of the first row that has one.
  const auto sort_key = [&](const SeparableResample& map) {
    if (merging == Merging::kLargest || map.extent >= x.shape()[map.dim]) return kMaxDims - map.dim;
    return map.dim - (y.spec().layout().pieces(map.dim) == 1 ? 2 : 1) * kMaxDims;
  };
  std::ranges::sort(maps, {}, sort_key);
  for (const SeparableResample& map : maps) {
    y = map.is_mean ? mean(y, map.dim, {.keepdims = true})
                    : mapped(reduced_if_partial(y), map, merging);
  }
  y = reduced_if_partial(y);
  return converted_to(y, dtype);
}

}  // namespace shardtensor::internal
