// The CPU takes points in batches. It first places a batch in the shard with vector instructions,
// so that it can prefetch the nodes while it then goes through the points.

#include <algorithm>
#include <cstring>
#include <vector>

#include "shardtensor/base/util/avx2.h"
#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/cpu/threads.h"
#include "shardtensor/kernels/portable/grid_transfer_item.h"

namespace shardtensor::internal::cpu {
namespace {

using Args = CompactArgs<GridTransfer>;

constexpr int kLanes = 4;
constexpr int64_t kBatch = 512;
constexpr int64_t kPrefetchAhead = 16;
constexpr int64_t kPointsPerTask = 16 * kBatch;
// One point costs about as much as this many elements of an elementwise kernel.
constexpr int64_t kPointCost = 8;

using Doubles = double __attribute__((vector_size(kLanes * sizeof(double))));
using Longs = int64_t __attribute__((vector_size(kLanes * sizeof(int64_t))));
using Ints = int32_t __attribute__((vector_size(kLanes * sizeof(int32_t))));

struct Batch {
  // A point is *inner* if all the corners of its cell are in the shard, without wrapping.
  int64_t is_inner[kBatch];
  // For each point, this is the offset of its first corner, or of some node if it is not inner.
  int64_t offsets[kBatch];
  double upper[GridTransfer::kMostDims][kBatch];
};

// The weights have the same bits as those of a `WindowCell`, so that the cuts do not affect them.
template <typename P, int kDims>
void place_points(const GridTransfer grid, const P* positions, int64_t count, Batch& batch) {
  // A whole number plus this has that number in its low bits.
  const Doubles shift = Doubles() + 0x1.8p52;
  int64_t at = 0;
  for (; at + kLanes <= count; at += kLanes) {
    Doubles offset = shift;
    Longs is_inner = Longs() - 1;
    for (int dim = 0; dim < kDims; ++dim) {
      const GridTransfer::Line& line = grid.lines[dim];
      const P* first = positions + at * kDims + dim;
      const Doubles coordinate = {first[0], first[kDims], first[2 * kDims], first[3 * kDims]};
      const Doubles place =
          (coordinate - line.origin) * line.inverse_spacing - static_cast<double>(line.first);
      const auto cells = static_cast<double>(std::min<int64_t>(line.length - 1, INT32_MAX));
      const Longs is_within = (place >= 0) & (place < cells);
      const Doubles cell = __builtin_convertvector(
          __builtin_convertvector(is_within ? place : Doubles(), Ints), Doubles);
      const Doubles upper =
          line.is_differentiated ? Doubles() + line.inverse_spacing : place - cell;
      std::memcpy(&batch.upper[dim][at], &upper, sizeof upper);
      offset += cell * static_cast<double>(grid.node_strides[0].space[dim]);
      is_inner &= is_within;
    }
    const Longs offsets = reinterpret_cast<Longs>(offset) - reinterpret_cast<Longs>(shift);
    std::memcpy(&batch.offsets[at], &offsets, sizeof offsets);
    std::memcpy(&batch.is_inner[at], &is_inner, sizeof is_inner);
  }
  std::fill(batch.is_inner + at, batch.is_inner + count, 0);
  std::fill(batch.offsets + at, batch.offsets + count, 0);
}

SHARDTENSOR_ALSO_IN_AVX2 void place_batch(const Args& args, int64_t first, int64_t count,
                                          Batch& batch) {
  dispatch_grid_transfer(args, [&](auto /*zero*/, auto dims) {
    const auto place = [&](const auto* positions) {
      place_points<std::remove_cvref_t<decltype(*positions)>, dims>(
          args.operation, positions + first * dims, count, batch);
    };
    args.operation.position_dtype == DType::kFloat32
        ? place(args.array<float>(GridTransfer::kPositions))
        : place(args.array<double>(GridTransfer::kPositions));
  });
}

// Transfers the inner points of a batch. `kIsDense` promises one component, and a last stride of 1.
// The list is followed by `kPrefetchAhead` more indices into the batch.
template <typename T, int kDims, bool kDeposits, bool kIsDense>
void transfer_inner(const Args& args, int64_t first, const Batch& batch,
                    std::span<const int16_t> points) {
  using Weights = CornerWeights<T, kDims>;
  const GridTransfer& grid = args.operation;
  const GridTransfer::Strides strides = grid.node_strides[0];
  const GridTransfer::Strides value_strides = grid.value_strides;
  const int64_t components = kIsDense ? 1 : grid.components;
  const int64_t last_stride = kIsDense ? 1 : strides.space[kDims - 1];
  T total[kDims];
  int64_t rows[Weights::kCount / 2] = {};
  for (int dim = 0; dim < kDims; ++dim) {
    total[dim] = grid.lines[dim].is_differentiated ? 0 : 1;
    for (int row = 0; row < Weights::kCount / 2; ++row)
      rows[row] += Weights::side_of(2 * row, dim) * strides.space[dim];
  }
  T* const shard = args.array<T>(GridTransfer::kShard);
  T* const values = args.array<T>(GridTransfer::kValues) + first * value_strides.space[0];
  for (const int16_t& point : points) {
    const T* const ahead = shard + batch.offsets[(&point)[kPrefetchAhead]];
    for (const int64_t row : rows) __builtin_prefetch(ahead + row);
    T upper[kDims];
    for (int dim = 0; dim < kDims; ++dim) upper[dim] = static_cast<T>(batch.upper[dim][point]);
    const Weights weights(upper, total);
    for (int64_t component = 0; component < components; ++component) {
      T* const nodes = shard + batch.offsets[point] + component * strides.component;
      T& value = values[point * value_strides.space[0] + component * value_strides.component];
      T held = kDeposits ? value : T();
      for (int row = 0; row < Weights::kCount / 2; ++row) {
        T* const pair = nodes + rows[row];
        if constexpr (kDeposits) {
          pair[0] += weights.at[2 * row] * held;
          pair[last_stride] += weights.at[2 * row + 1] * held;
        } else {
          held += weights.at[2 * row] * pair[0];
          held += weights.at[2 * row + 1] * pair[last_stride];
        }
      }
      if constexpr (!kDeposits) value = held;
    }
  }
}

// Transfers any point. Returns false if it is not in the window.
template <typename T, int kDims>
[[gnu::flatten]] bool transfer_point(const Args& args, int64_t point) {
  WindowCell<T, kDims> cell(args);
  if (args.operation.pass == GridTransfer::Pass::kInterpolate) return cell.interpolate(point);
  if (!cell.find(point)) return false;
  const CornerWeights<T, kDims> weights = cell.weights();
  for (int corner = 0; corner < weights.kCount && args.operation.components > 0; ++corner)
    cell.add_to(cell.corner(corner), weights.at[corner], point);
  return true;
}

template <typename T, int kDims>
void transfer_range(const Args& args, int64_t begin, int64_t end, std::vector<int64_t>& strays) {
  const GridTransfer& grid = args.operation;
  const bool is_dense = grid.components == 1 && grid.node_strides[0].space[kDims - 1] == 1;
  const auto inner_loop = grid.pass == GridTransfer::Pass::kDeposit
                              ? (is_dense ? transfer_inner<T, kDims, true, true>
                                          : transfer_inner<T, kDims, true, false>)
                              : (is_dense ? transfer_inner<T, kDims, false, true>
                                          : transfer_inner<T, kDims, false, false>);
  Batch batch = {};
  int16_t inner[kBatch + kPrefetchAhead] = {};
  int16_t others[kBatch];
  for (int64_t first = begin; first < end; first += kBatch) {
    const int64_t count = std::min(kBatch, end - first);
    place_batch(args, first, count, batch);
    // The points are sorted into the two lists without a branch, which would be hard to predict.
    size_t inner_count = 0;
    for (int16_t point = 0; point < count; ++point) {
      inner[inner_count] = others[point - inner_count] = point;
      inner_count += batch.is_inner[point] & 1;
    }
    if (inner_count > 0 && grid.components > 0)
      inner_loop(args, first, batch, {inner, inner_count});
    for (const int16_t point : std::span(others, count - inner_count)) {
      if (!transfer_point<T, kDims>(args, first + point)) strays.push_back(first + point);
    }
  }
}

}  // namespace

std::vector<int64_t> transfer_at_points(const Args& args) {
  // A deposit is one task, since two points may go to the same node.
  const bool deposits = args.operation.pass == GridTransfer::Pass::kDeposit;
  const int64_t length = deposits ? args.item_count : kPointsPerTask;
  std::vector<std::vector<int64_t>> strays(ceil_div(args.item_count, length));
  parallel_for(std::ssize(strays), args.item_count * kPointCost, [&](int64_t begin, int64_t end) {
    dispatch_grid_transfer(args, [&](auto zero, auto dims) {
      transfer_range<decltype(zero), dims>(args, begin * length,
                                           std::min(end * length, args.item_count), strays[begin]);
    });
  });
  for (size_t task = 1; task < strays.size(); ++task)
    strays[0].insert(strays[0].end(), strays[task].begin(), strays[task].end());
  return std::move(strays[0]);
}

}  // namespace shardtensor::internal::cpu
