#include "shardtensor/ops/convolution/grid_sampler.h"

#include <array>
#include <cmath>

#include "shardtensor/core/align.h"
#include "shardtensor/core/factories.h"
#include "shardtensor/core/lineage.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/kernels/weighted_cells.h"
#include "shardtensor/ops/indexing/index_lists.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {
namespace {

// Maps a coordinate of the grid to cells of one dimension, with the arithmetic of PyTorch.
template <typename T>
class SampledLine {
 public:
  struct Place {
    int64_t first_cell;
    T fraction;
    T slope;  // This is the fraction's derivative with respect to the coordinate.
  };

  SampledLine() = default;
  SampledLine(int64_t extent, const GridSampleOptions& options)
      : last_(static_cast<T>(extent - 1)),
        span_(static_cast<T>(options.align_corners ? extent - 1 : extent)),
        edge_(options.align_corners ? T(0) : T(-0.5)),
        padding_(options.padding),
        is_nearest_(options.mode == Interpolation::kNearest) {}

  Place place_of(T coordinate) const {
    T slope = span_ / 2;
    T at = (std::isnan(coordinate) ? 0 : (coordinate + 1) * slope) + edge_;
    if (padding_ == GridPadding::kReflection && !(at >= edge_ && at < edge_ + span_)) {
      const T in_period = std::fmod(std::abs(at - edge_), 2 * span_);
      const bool is_returning = in_period >= span_;
      if ((at < edge_) != is_returning) slope = -slope;
      at = (is_returning ? 2 * span_ - in_period : in_period) + edge_;
    }
    if (padding_ != GridPadding::kZeros && !(at > 0 && at < last_)) {
      at = at > 0 ? last_ : 0;
      slope = 0;
    }
    if (is_nearest_) at = std::rint(at);
    // Both cells of a point that is far outside are outside too, and it may not fit an integer.
    if (!(at >= -1 && at <= last_ + 1)) return {-2, 0, 0};
    const int64_t cell = at < 0 ? -1 : static_cast<int64_t>(at);
    return {cell, at - static_cast<T>(cell), slope};
  }

 private:
  T last_ = 0;
  T span_ = 0;  // The coordinates from -1 to 1 cover this many cells, starting at `edge_`.
  T edge_ = 0;
  GridPadding padding_ = GridPadding::kZeros;
  bool is_nearest_ = false;
};

// Describes this rank's part of an image without its channels, and collects the taps beyond it.
struct SampledShard {
  Shape shape;
  Box own;
  /// These lead from an index within `own` to a column of the table.
  Shape steps;
  /// For each tap that another rank holds, these have its entry among all the taps, and its cell's
  /// row-major position in `shape`.
  std::vector<int64_t> remote_taps = {};
  std::vector<int64_t> remote_cells = {};

  // Returns the column of the cell at a global index. That is -1 for now if the cell is remote.
  int64_t column_of(const int64_t* index, int64_t tap) {
    int64_t column = 0;
    int64_t position = 0;
    bool is_own = true;
    for (int dim = 0; dim < shape.size(); ++dim) {
      if (index[dim] < 0 || index[dim] >= shape[dim]) return -1;
      const int64_t within = index[dim] - own.offset[dim];
      is_own = is_own && within >= 0 && within < own.shape[dim];
      column += within * steps[dim];
      position = position * shape[dim] + index[dim];
    }
    if (is_own) return column;
    remote_taps.push_back(tap);
    remote_cells.push_back(position);
    return -1;
  }
};

// Bit c of a tap's number says whether it is the second cell along coordinate c, which runs along
// dimension `kDims - c` of the shard.
template <typename T, int kDims>
void find_grid_taps(const Tensor& grid, const GridSampleOptions& options, SampledShard& shard,
                    const Tensor& cells, const Tensor& fractions) {
  const int64_t taps = cells.shape()[1];
  std::array<SampledLine<T>, kDims> lines;
  std::array<int64_t, kDims> origins = {};
  std::array<int64_t, kDims> limits = {};
  std::array<int64_t, kDims> steps = {};
  std::array<int64_t, 1 << kDims> tap_steps = {};
  for (int c = 0; c < kDims; ++c) {
    lines[c] = SampledLine<T>(shard.shape[kDims - c], options);
    origins[c] = shard.own.offset[kDims - c];
    limits[c] = shard.own.shape[kDims - c] - (taps == 1 ? 0 : 1);
    steps[c] = shard.steps[kDims - c];
    for (int tap = 0; tap < taps; ++tap) tap_steps[tap] += (tap >> c & 1) * steps[c];
  }
  const T* coordinates = grid.elements<T>();
  auto* columns = cells.elements<int64_t>();
  T* fraction = fractions.elements<T>();
  const int64_t points = cells.shape()[0] / grid.shape()[0];
  for (int64_t entry = 0, point = 0; entry < grid.shape()[0]; ++entry) {
    for (; point < (entry + 1) * points; ++point) {
      std::array<int64_t, kDims> first = {};
      int64_t column = entry * shard.steps[0];
      bool is_inside = true;
#pragma GCC unroll 3
      for (int c = 0; c < kDims; ++c) {
        const auto place = lines[c].place_of(*coordinates++);
        first[c] = place.first_cell;
        *fraction++ = place.fraction;
        *fraction++ = place.slope;
        is_inside = is_inside && first[c] >= origins[c] && first[c] - origins[c] < limits[c];
        column += (first[c] - origins[c]) * steps[c];
      }
      if (is_inside) {
        for (int tap = 0; tap < taps; ++tap) columns[point * taps + tap] = column + tap_steps[tap];
        continue;
      }
      for (int tap = 0; tap < taps; ++tap) {
        std::array<int64_t, kDims + 1> index = {shard.own.offset[0] + entry};
        for (int c = 0; c < kDims; ++c) index[kDims - c] = first[c] + (tap >> c & 1);
        columns[point * taps + tap] = shard.column_of(index.data(), point * taps + tap);
      }
    }
  }
}

template <typename T, int kDims>
void find_linear_weights(const Tensor& weights, const Tensor& fractions, unsigned derivatives) {
  const T* fraction = fractions.elements<T>();
  T* out = weights.elements<T>();
  for (int64_t left = weights.shape()[0]; left > 0; --left, fraction += 2 * kDims) {
    T factors[kDims][2];
#pragma GCC unroll 3
    for (int c = 0; c < kDims; ++c) {
      const bool is_differentiated = (derivatives >> c & 1) != 0;
      factors[c][1] = fraction[2 * c + int{is_differentiated}];
      factors[c][0] = (is_differentiated ? T(0) : T(1)) - factors[c][1];
    }
#pragma GCC unroll 8
    for (int tap = 0; tap < 1 << kDims; ++tap) {
      const T in_plane = factors[0][tap & 1] * factors[1][tap >> 1 & 1];
      *out++ = kDims == 2 ? in_plane : in_plane * factors[kDims - 1][tap >> 2];
    }
  }
}

// Calls `fn` with a zero of the dtype, and with the number of coordinates as a constant.
template <typename Fn>
void dispatch_grid_kind(DType dtype, int64_t dims, const Fn& fn) {
  const auto with_dims = [&](auto zero) {
    dims == 2 ? fn(zero, std::integral_constant<int, 2>())
              : fn(zero, std::integral_constant<int, 3>());
  };
  dtype == DType::kFloat32 ? with_dims(0.0F) : with_dims(0.0);
}

// Views compact [batch, channels, space...] as [batch, channels, points].
Tensor with_flat_space(const Tensor& part) {
  Shape shape = {part.shape()[0], part.shape()[1], 1};
  for (int dim = 2; dim < part.ndim(); ++dim) shape[2] *= part.shape()[dim];
  return reshaped(part, shape);
}

}  // namespace

// The image stays where it is. An axis that cuts its space shares out the points, if need be along
// the same dimension, since a point is often near the cell that has its index.
GridSampler::Specs GridSampler::specs_for(const ShardTensor& image, const ShardTensor& grid) {
  const ShardSpec of_image = resolved_spec(image);
  const ShardSpec of_grid = resolved_spec(grid);
  const int last = grid.ndim() - 1;
  SpecBuilder samples(replicated_spec(
      image.mesh(), with_dim(without_dim(grid.shape(), last), 1, image.shape()[1])));
  SpecBuilder source(of_image);
  for (size_t axis = 0; axis < source.placements.size(); ++axis) {
    Placement& held = source.placements[axis];
    const Placement asked = of_grid.placements()[axis];
    if (held.is_replicate() && asked == Shard(0))
      source.resize(0, image.shape()[0]).placements[axis] = asked;
    const bool cuts_points = asked.is_shard() && asked.dim() > 0 && asked.dim() < last;
    const bool follows_points = cuts_points && (held.is_replicate() || held.dim() > 1);
    samples.placements[axis] = follows_points ? Shard(asked.dim() + 1) : held;
  }
  adopt_cuts(source, 0, of_grid, 0);
  adopt_cuts(source, 0, of_image, 0);
  const ShardSpec of_source = source.spec();
  for (int dim = 0; dim <= last; ++dim) {
    adopt_cuts(samples, dim, of_source, dim);
    if (dim > 1) adopt_cuts(samples, dim, of_grid, dim - 1);
  }
  SpecBuilder points = samples;
  points.unshard(1, Replicate()).remove(1);
  points.shape.push_back(last - 1);
  points.lengths.emplace_back();
  return {of_source, points.spec(), samples.spec()};
}

GridSampler::GridSampler(const ShardTensor& image, const ShardTensor& grid,
                         const GridSampleOptions& options, DType dtype)
    : specs_(specs_for(image, grid)), options_(options), dtype_(dtype) {
  const DeviceMesh& mesh = image.mesh();
  const ShardSpec of_cells = SpecBuilder(specs_.image).unshard(1, Replicate()).remove(1).spec();
  std::vector<int> axes;
  for (int axis = 0; axis < mesh.shape().size(); ++axis) {
    const Placement placement = of_cells.placements()[axis];
    if (placement.is_shard() && placement.dim() > 0 && mesh.shape()[axis] > 1) axes.push_back(axis);
  }
  if (!axes.empty())
    permit_communication([] { return "fetch cells from the other shards of space"; });
  const LineageScope scope(&mesh.state(), hash_of("GridCells", hash(), lineage_of(grid)));
  const Tensor part = reshard_if_needed(grid.detach(), specs_.grid).local();
  if (!mesh.is_member()) return;

  const Box own = of_cells.local_box();
  SampledShard shard = {of_cells.shape(), own, compact_strides(own.shape)};
  if (axes.empty()) shard.steps[0] *= specs_.image.local_box().shape[1];
  const int dims = grid.ndim() - 2;
  const int64_t points = part.numel() / dims;
  cells_ = Tensor::empty({points, is_nearest() ? 1 : 1 << dims}, DType::kInt64);
  fractions_ = Tensor::empty({points, dims, 2}, dtype);
  if (points != 0) {
    const Tensor on_host =
        contiguous(as_dtype(part.device().is_cpu() ? part : part.to(Device::cpu()), dtype));
    dispatch_grid_kind(dtype, dims, [&](auto zero, auto count) {
      find_grid_taps<decltype(zero), decltype(count)::value>(on_host, options, shard, cells_,
                                                             fractions_);
    });
  }
  if (axes.empty()) return;

  const std::vector<int64_t> distinct = number_distinct_rows(shard.remote_cells);
  own_cells_ = own.shape.numel();
  fetched_cells_ = std::ssize(distinct);
  auto* columns = cells_.elements<int64_t>();
  for (size_t tap = 0; tap < shard.remote_taps.size(); ++tap)
    columns[shard.remote_taps[tap]] = own_cells_ + shard.remote_cells[tap];
  std::vector<RowAddress> wanted;
  wanted.reserve(distinct.size());
  for (const int64_t cell : distinct)
    wanted.push_back(element_address(of_cells.layout(), axes, cell));
  routes_ =
      std::make_shared<const RowRoutes>(mesh, axes, wanted, specs_.image.layout().fingerprint());
}

uint64_t GridSampler::hash() const {
  return hash_of("GridSampler", options_.mode, options_.padding, options_.align_corners);
}

ShardTensor GridSampler::sample(const ShardTensor& image, unsigned derivatives) const {
  const Tensor part = reshard_if_needed(image, specs_.image).local();
  ShardTensor samples = allocate(operation(), specs_.samples, dtype_);
  if (!samples.mesh().is_member()) return samples;
  const Tensor shard = as_dtype(part, dtype_);
  const Tensor table = table_for(routes_ ? shard : contiguous(shard));
  if (routes_) {
    shard_within(table).copy_from(shard);
    routes_->fetch(table.slice(1, own_cells_, table.shape()[1]), table.slice(1, 0, own_cells_), 1);
  }
  weigh_cells(with_flat_space(samples.local()), table, cells_, weights(derivatives));
  return samples;
}

ShardTensor GridSampler::spread(const ShardTensor& samples, unsigned derivatives) const {
  const Tensor part = reshard_if_needed(samples, specs_.samples).local();
  ShardTensor image = allocate(operation(), summed_over(specs_.image, specs_.samples), dtype_);
  if (!image.mesh().is_member()) return image;
  const Tensor table = table_for(image.local());
  (routes_ ? table : image.local()).fill(0);
  spread_to_cells(table, with_flat_space(contiguous(as_dtype(part, dtype_))), cells_,
                  weights(derivatives));
  if (routes_) {
    routes_->sum_into(table.slice(1, 0, own_cells_), table.slice(1, own_cells_, table.shape()[1]),
                      1);
    image.local().copy_from(shard_within(table));
  }
  return image;
}

Tensor GridSampler::weights(unsigned derivatives) const {
  Tensor weights = Tensor::empty(cells_.shape(), dtype_);
  if (is_nearest()) {
    weights.fill(1);
    return weights;
  }
  dispatch_grid_kind(dtype_, fractions_.shape()[1], [&](auto zero, auto count) {
    find_linear_weights<decltype(zero), decltype(count)::value>(weights, fractions_, derivatives);
  });
  return weights;
}

// In the view, a channel's row reaches over the other channels to the next entry of the batch.
Tensor GridSampler::table_for(const Tensor& shard) const {
  const int64_t channels = shard.shape()[1];
  if (routes_ || shard.numel() == 0)
    return Tensor::empty({channels, own_cells_ + fetched_cells_}, dtype_, shard.device());
  const int64_t per_channel = shard.numel() / shard.shape()[0] / channels;
  return shard.restrided(dtype_, {channels, shard.numel() - (channels - 1) * per_channel},
                         {per_channel, 1}, shard.storage_offset());
}

Tensor GridSampler::shard_within(const Tensor& table) const {
  const Shape shape = specs_.image.local_box().shape;
  return table.restrided(
      dtype_, shape, with_dim(compact_strides(without_dim(shape, 1)), 1, table.strides()[0]), 0);
}

}  // namespace shardtensor::internal
