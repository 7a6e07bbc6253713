#include <algorithm>
#include <cmath>

#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/primitive.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/core/window_fetcher.h"
#include "shardtensor/kernels/neighborhood.h"
#include "shardtensor/ops/arguments.h"
#include "shardtensor/ops/attention.h"
#include "shardtensor/ops/attention/composed.h"
#include "shardtensor/ops/convolution/window_geometry.h"
#include "shardtensor/ops/indexing.h"
#include "shardtensor/ops/shapes.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor {

using namespace internal;

namespace {

using Line = Neighborhoods::Line;

// Tiles are this large so that most of a tile's keys are not in its halo.
constexpr int64_t kLeastQueriesPerTile = 4096;

// Returns the keys that `queries` see. Windows advance with their queries, but only among queries
// that are `dilation` apart.
Range keys_for(const Line& line, Range queries) {
  Range keys = {line.extent, 0};
  for (int64_t phase = 0; phase < std::min(line.dilation, queries.length()); ++phase) {
    keys.begin = std::min(keys.begin, line.first_key_of(queries.begin + phase));
    keys.end = std::max(keys.end, line.first_key_of(queries.end - 1 - phase));
  }
  return {keys.begin, keys.end + (line.kernel - 1) * line.dilation + 1};
}

// Holds the operands, which have the same cuts, with their halos.
class Neighborhood {
 public:
  Neighborhood(Inputs in, const Neighborhoods& geometry)
      : queries_(in[0]),
        geometry_(geometry),
        key_windows_(windows_of(in[1])),
        value_windows_(windows_of(in[2])),
        keys_(key_windows_.fetch(in[1].local())),
        values_(value_windows_.fetch(in[2].local())) {}

  ShardTensor attend(const ShardSpec& spec) const {
    ShardTensor result = allocate(operation(), spec, queries_.dtype());
    for_each_tile([&](const WindowFetcher::Tile& tile, const NeighborhoodTile& cells) {
      result.local().slice(of_values(tile.local)).copy_from(cells.attend());
    });
    return result;
  }

  Tensors gradients(const ShardTensor& of_result) const {
    const DType dtype = queries_.dtype();
    const ShardTensor of_queries = allocate(operation(), queries_.spec(), dtype);
    Tensor value_sums;
    const Tensor key_sums = key_windows_.sum(dtype, [&](const WindowFetcher::FetchedWindow& keys) {
      value_sums = value_windows_.sum(dtype, [&](const WindowFetcher::FetchedWindow& values) {
        for_each_tile([&](const WindowFetcher::Tile& tile, const NeighborhoodTile& cells) {
          const std::array terms = cells.gradients(of_result.local().slice(of_values(tile.local)));
          of_queries.local().slice(tile.local).copy_from(terms[0]);
          keys.add(tile, terms[1]);
          values.add(tile, terms[2]);
        });
      });
    });
    return {of_queries, wrap(queries_.spec(), key_sums), wrap(of_result.spec(), value_sums)};
  }

 private:
  int dims() const { return queries_.ndim() - 3; }
  // Returns the index in `lines` for dimension `dim` of the tensors.
  int line_of(int dim) const { return dim + 2 - dims(); }

  WindowFetcher windows_of(const ShardTensor& x) const {
    std::vector<ReceptiveField> receptive_fields(x.ndim());
    for (int dim = 1; dim <= dims(); ++dim) {
      receptive_fields[dim].positions_for = [line = geometry_.lines[line_of(dim)]](Range queries) {
        return keys_for(line, queries);
      };
    }
    receptive_fields.back() = ReceptiveField::whole_piece();
    return {x.spec(), x.spec(), std::move(receptive_fields)};
  }

  Box of_values(Box box) const {
    box.shape[box.shape.size() - 1] = geometry_.value_width;
    return box;
  }

  void for_each_tile(
      absl::FunctionRef<void(const WindowFetcher::Tile&, const NeighborhoodTile&)> fn) const {
    int64_t elements = 1;
    for (const Line& line : geometry_.lines) elements *= line.kernel;
    elements += 2 * (geometry_.width + geometry_.value_width);
    key_windows_.for_each_tile(
        elements * item_size(queries_.dtype()), kLeastQueriesPerTile,
        [&](const WindowFetcher::Tile& tile) {
          Neighborhoods own = geometry_;
          own.heads = tile.local.shape[dims() + 1];
          for (int dim = 1; dim <= dims(); ++dim) {
            Line& line = own.lines[line_of(dim)];
            line = {line.extent,
                    line.kernel,
                    line.dilation,
                    tile.global.offset[dim],
                    tile.global.shape[dim],
                    tile.positions.offset[dim],
                    tile.positions.shape[dim]};
          }
          fn(tile, {own, queries_.local().slice(tile.local), keys_.read(tile.positions),
                    values_.read(of_values(tile.positions))});
        });
  }

  const ShardTensor& queries_;
  Neighborhoods geometry_;
  WindowFetcher key_windows_;
  WindowFetcher value_windows_;
  WindowFetcher::FetchedWindow keys_;
  WindowFetcher::FetchedWindow values_;
};

// The inputs of this primitive are the queries, keys and values, which are cut alike.
class NeighborhoodAttention final : public Primitive {
 public:
  explicit NeighborhoodAttention(const Neighborhoods& geometry) : geometry_(geometry) {}

  uint64_t hash() const override {
    Hash windows;
    for (const Line& line : geometry_.lines) windows.add(line.kernel).add(line.dilation);
    return hash_of("NeighborhoodAttention", windows.value(), geometry_.scale);
  }

  Tensors evaluate(Inputs in) const override {
    return {Neighborhood(in, geometry_).attend(in[2].spec())};
  }

  bool saves_input(int /*input*/, WantedInputs /*wanted*/) const override { return true; }

  Tensors vjp(const BackwardContext& context) const override {
    const Inputs in = context.inputs;
    if (!context.is_differentiated) {
      return run_gradient_kernels(context, [&] {
        return Neighborhood(in, geometry_)
            .gradients(reshard_if_needed(context.gradient(), in[2].spec()));
      });
    }
    const std::array wanted = {context.wants(0), context.wants(1), context.wants(2), false};
    const Tensors of_windows = composed(in).vjp(unsqueeze(context.gradient(), -2), wanted);
    return context.for_each_wanted([&](int input) {
      return input == 0 ? squeeze(of_windows[0], -2) : add_windows(of_windows[input], in[input]);
    });
  }

  Tensors jvp(const ForwardContext& context) const override {
    const Inputs given = context.tangents;
    const std::array tangents = {given[0].defined() ? unsqueeze(given[0], -2) : ShardTensor(),
                                 windows_of(given[1]), windows_of(given[2]), ShardTensor()};
    return {squeeze(composed(context.inputs).jvp(tangents), -2)};
  }

 private:
  // Each query attends, by itself, to the copies of its window.
  ComposedAttention composed(Inputs in) const {
    return {unsqueeze(in[0], -2), windows_of(in[1]),        windows_of(in[2]), {},
            geometry_.scale,      /*diagonal=*/std::nullopt};
  }

  // Returns the line of dimension `dim` of `x`.
  const Line& line_of(const ShardTensor& x, int dim) const {
    return geometry_.lines[dim + 5 - x.ndim()];
  }

  // Returns the position along `dim` of tap number `tap` of each query's window.
  ShardTensor positions(const ShardTensor& x, int dim, int64_t tap) const {
    const Line& line = line_of(x, dim);
    return from_function<int64_t>(
        replicated_spec(x.mesh(), {line.extent}),
        [&](const Shape& query) { return line.first_key_of(query[0]) + tap * line.dilation; });
  }

  // Gathers each query's window, from [batch, space..., heads, width] to [batch, space..., heads,
  // window, width].
  ShardTensor windows_of(const ShardTensor& x) const {
    if (!x.defined()) return x;
    ShardTensor windows = unsqueeze(x, -2);
    for (int dim = 1; dim < x.ndim() - 2; ++dim) {
      std::vector<ShardTensor> taps;
      taps.reserve(line_of(x, dim).kernel);
      for (int64_t tap = 0; tap < line_of(x, dim).kernel; ++tap)
        taps.push_back(index_select(windows, dim, positions(x, dim, tap)));
      windows = concatenate(taps, -2);
    }
    return windows;
  }

  // This is the adjoint of `windows_of(x)`.
  ShardTensor add_windows(ShardTensor windows, const ShardTensor& x) const {
    for (int dim = x.ndim() - 3; dim >= 1; --dim) {
      const std::vector<ShardTensor> taps = split(windows, line_of(x, dim).kernel, -2);
      windows = zeros(resolved_spec(taps[0]), windows.dtype());
      for (int64_t tap = 0; tap < std::ssize(taps); ++tap)
        windows = index_add(windows, dim, positions(x, dim, tap), taps[tap]);
    }
    return squeeze(windows, -2);
  }

  Neighborhoods geometry_;
};

Neighborhoods checked_geometry(std::span<const ShardTensor> in, const Shape& kernel,
                               const NeighborhoodOptions& options) {
  const Shape& shape = in[0].shape();
  const int dims = shape.size() - 3;
  if (dims < 1 || dims > 3 || shape[dims + 2] == 0)
    throw_invalid_argument(
        "the query has to be [batch, 1 to 3 dimensions of space, heads, width], with some width");
  if (in[1].shape() != shape || in[2].ndim() != shape.size() ||
      with_extent(in[2].shape(), dims + 2, shape[dims + 2]) != shape)
    throw_invalid_argument(
        "the key has to have the query's shape, and so has the value, but for its width");
  if (kernel.empty()) throw_invalid_argument("the kernel has no entries");
  const Shape taps = per_dimension("kernel", kernel, dims, 1);
  const Shape dilation = per_dimension("dilation", options.dilation, dims, 1);
  Neighborhoods geometry = {};
  geometry.width = shape[dims + 2];
  geometry.value_width = in[2].shape()[dims + 2];
  geometry.scale = options.scale.value_or(1 / std::sqrt(static_cast<double>(geometry.width)));
  std::ranges::fill(geometry.lines, Line{1, 1, 1, 0, 1, 0, 1});
  for (int dim = 0; dim < dims; ++dim) {
    if (taps[dim] * dilation[dim] > shape[dim + 1]) {
      throw_invalid_argument(
          "a kernel of %d with dilation %d needs %d cells, but dimension %d has %d", taps[dim],
          dilation[dim], taps[dim] * dilation[dim], dim + 1, shape[dim + 1]);
    }
    geometry.lines[3 - dims + dim] = {shape[dim + 1], taps[dim], dilation[dim], 0, 0, 0, 0};
  }
  return geometry;
}

}  // namespace

ShardTensor neighborhood_attention(const Operand& query, const Operand& key, const Operand& value,
                                   const Shape& kernel, const NeighborhoodOptions& options) {
  constexpr const char* kName = "neighborhood_attention";
  const std::vector<ShardTensor> operands = on_one_mesh(kName, Operands{query, key, value});
  const OperatorCall call(kName, operands);
  const DType dtype = real_result_type(operands);
  const Neighborhoods geometry = checked_geometry(operands, kernel, options);
  const std::vector<ShardSpec> specs =
      solved_specs(ShardingRule({"...d", "...d", "...e"}, "...e").keeps_whole('e'), operands);
  std::array<ShardTensor, 3> in;
  for (int input = 0; input < 3; ++input)
    in[input] =
        converted_to(reshard_if_needed(operands[input], specs[input]), at_least_single(dtype));
  return converted_to(dispatch(NeighborhoodAttention(geometry), in), dtype);
}

}  // namespace shardtensor
