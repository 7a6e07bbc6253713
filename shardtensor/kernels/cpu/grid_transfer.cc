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

constexpr int kTransferLanes = 4;
constexpr int64_t kBatch = 256;
constexpr int64_t kPrefetchAhead = 16;
constexpr int64_t kPointsPerTask = 32 * kBatch;
// One point costs about as much as this many elements of an elementwise kernel.
constexpr int64_t kPointCost = 8;

using Doubles = double __attribute__((vector_size(kTransferLanes * sizeof(double))));
using Longs = int64_t __attribute__((vector_size(kTransferLanes * sizeof(int64_t))));

template <typename T>
struct PairOf {
  using Type [[gnu::vector_size(2 * sizeof(T))]] = T;
};

struct Batch {
  int64_t first;
  int64_t count;
  // A point is *inner* if all the corners of its cell are in the shard, without wrapping.
  int64_t is_inner[kBatch];
  // For each point, this is the offset of its first corner, or of some node if it is not inner.
  int64_t offsets[kBatch + kPrefetchAhead];
  // These are the points' `CellWeights`.
  double rows[4][kBatch];
  double ends[2][kBatch];
  int64_t outer_count;
  int64_t outer_points[kBatch];
};

void store_lanes(double* first, const Doubles& lanes) {
  const Doubles held = lanes;
  std::memcpy(first, &held, sizeof held);
}

// The weights have the same bits as those of a `WindowCell`, so that the cuts do not affect them.
template <typename P, int kDims>
void place_points(const GridTransfer grid, const P* positions, Batch& batch) {
  // A whole number plus this has that number in its low bits.
  const Doubles shift = Doubles() + 0x1.8p52;
  const auto one = reinterpret_cast<Longs>(Doubles() + 1);
  const int64_t count = batch.count;
  int64_t at = 0;
  for (; at + kTransferLanes <= count; at += kTransferLanes) {
    Doubles offset = shift;
    Doubles fractions[kDims];
    Longs is_inner = Longs() - 1;
    const P* const next_batch = positions + (batch.first + at + kBatch) * kDims;
    __builtin_prefetch(next_batch);
    __builtin_prefetch(next_batch + kTransferLanes / 2 * kDims);
    SHARDTENSOR_UNROLL_ON_CPU
    for (int dim = 0; dim < kDims; ++dim) {
      const GridTransfer::Line& line = grid.lines[dim];
      const P* first = positions + (batch.first + at) * kDims + dim;
      const Doubles coordinate = {first[0], first[kDims], first[2 * kDims], first[3 * kDims]};
      const Doubles place =
          (coordinate - line.origin) * line.inverse_spacing - static_cast<double>(line.first);
      const Longs is_within = (place >= 0) & (place < static_cast<double>(line.length - 1));
      const auto kept = reinterpret_cast<Doubles>(reinterpret_cast<Longs>(place) & is_within);
      const Doubles rounded = kept + shift - shift;
      const Doubles cell = rounded - reinterpret_cast<Doubles>(one & (rounded > kept));
      fractions[dim] = place - cell;
      offset += cell * static_cast<double>(grid.nodes[0].strides[dim]);
      is_inner &= is_within;
    }
    const CellWeights<Doubles, kDims> weights(grid.lines, fractions);
    SHARDTENSOR_UNROLL_ON_CPU
    for (int row = 0; row < weights.kRows; ++row)
      store_lanes(&batch.rows[row][at], weights.rows[row]);
    store_lanes(&batch.ends[0][at], weights.ends[0]);
    store_lanes(&batch.ends[1][at], weights.ends[1]);
    const Longs offsets = reinterpret_cast<Longs>(offset) - reinterpret_cast<Longs>(shift);
    std::memcpy(&batch.offsets[at], &offsets, sizeof offsets);
    std::memcpy(&batch.is_inner[at], &is_inner, sizeof is_inner);
  }
  std::fill(batch.is_inner + at, batch.is_inner + count, 0);
}

// Transfers the inner points of a batch, and lists the others. `kIsDense` promises one component,
// and a last stride of 1.
template <typename T, int kDims, bool kDeposits, bool kIsDense>
void transfer_inner(const GridTransfer& grid, Batch& batch) {
  using Weights = CellWeights<double, kDims>;
  using Pair = typename PairOf<T>::Type;
  const GridTransfer::Block shard = grid.nodes[0];
  const GridTransfer::Block values = grid.values;
  const int64_t components = kIsDense ? 1 : grid.components;
  const int64_t step = kIsDense ? 1 : shard.strides[kDims - 1];
  // A deposit loads the nodes of a row one by one. A load of both would stall if it overlapped half
  // of a recent store, as it does when the points are in order.
  const int64_t load_step = kDeposits ? shard.strides[kDims - 1] : step;
  T* rows[Weights::kRows];
  for (int row = 0; row < Weights::kRows; ++row) {
    rows[row] = static_cast<T*>(shard.origin);
    for (int dim = 0; dim + 1 < kDims; ++dim)
      rows[row] += Weights::side_of(row, dim) * shard.strides[dim];
  }
  T* const first_value = static_cast<T*>(values.origin);
  int64_t* outer = batch.outer_points;
  for (int64_t at = 0, first = batch.first, count = batch.count; at < count; ++at) {
    for (const T* row : rows) __builtin_prefetch(row + batch.offsets[at + kPrefetchAhead]);
    if (batch.is_inner[at] == 0) {
      *outer++ = first + at;
      continue;
    }
    const Pair ends = {static_cast<T>(batch.ends[0][at]), static_cast<T>(batch.ends[1][at])};
    for (int64_t component = 0; component < components; ++component) {
      const int64_t offset = batch.offsets[at] + component * shard.component_stride;
      T& value =
          first_value[(first + at) * values.strides[0] + component * values.component_stride];
      Pair held = kDeposits ? ends * value : Pair();
      for (int row = 0; row < Weights::kRows; ++row) {
        const auto weight = static_cast<T>(batch.rows[row][at]);
        T* const node = rows[row] + offset;
        Pair pair = {node[0], node[load_step]};
        if constexpr (!kDeposits) {
          held += weight * pair;
        } else {
          pair += weight * held;
          node[0] = pair[0];
          node[step] = pair[1];
        }
      }
      if constexpr (!kDeposits) value = T() + ends[0] * held[0] + ends[1] * held[1];
    }
  }
  batch.outer_count = outer - batch.outer_points;
}

template <typename T, int kDims, bool kDeposits>
void transfer_batch(const Args& args, Batch& batch, std::vector<int64_t>& strays) {
  const GridTransfer& grid = args.operation;
  grid.components == 1 && grid.nodes[0].strides[kDims - 1] == 1
      ? transfer_inner<T, kDims, kDeposits, true>(grid, batch)
      : transfer_inner<T, kDims, kDeposits, false>(grid, batch);
  for (const int64_t point : std::span(batch.outer_points, batch.outer_count)) {
    WindowCell<T, kDims> cell(args);
    if (!(kDeposits ? cell.find(point) : cell.interpolate(point))) {
      strays.push_back(point);
    } else if (kDeposits && grid.components > 0) {
      const CellWeights<double, kDims> weights = cell.weights();
      SHARDTENSOR_UNROLL_ON_CPU
      for (int corner = 0; corner < 1 << kDims; ++corner)
        cell.add_to(cell.corner(corner / 2, corner % 2), weights.rows[corner / 2],
                    weights.ends[corner % 2], point);
    }
  }
}

SHARDTENSOR_ALSO_IN_AVX2 void place_batch(const Args& args, Batch& batch) {
  dispatch_grid_transfer(args, [&](auto /*zero*/, auto dims) {
    args.operation.position_dtype == DType::kFloat32
        ? place_points<float, dims>(args.operation, args.array<float>(GridTransfer::kPositions),
                                    batch)
        : place_points<double, dims>(args.operation, args.array<double>(GridTransfer::kPositions),
                                     batch);
  });
}

SHARDTENSOR_ALSO_IN_AVX2 void transfer_range(const Args& args, int64_t begin, int64_t end,
                                             std::vector<int64_t>& strays) {
  Batch batch = {};
  for (batch.first = begin; batch.first < end; batch.first += kBatch) {
    batch.count = std::min(kBatch, end - batch.first);
    place_batch(args, batch);
    dispatch_grid_transfer(args, [&](auto zero, auto dims) {
      args.operation.pass == GridTransfer::Pass::kDeposit
          ? transfer_batch<decltype(zero), dims, true>(args, batch, strays)
          : transfer_batch<decltype(zero), dims, false>(args, batch, strays);
    });
  }
}

}  // namespace

std::vector<int64_t> transfer_at_points(const Args& args) {
  // A deposit is one task, since two points may go to the same node.
  const bool deposits = args.operation.pass == GridTransfer::Pass::kDeposit;
  const int64_t length = deposits ? args.item_count : kPointsPerTask;
  std::vector<std::vector<int64_t>> strays(ceil_div(args.item_count, length));
  parallel_for(std::ssize(strays), args.item_count * kPointCost, [&](int64_t begin, int64_t end) {
    transfer_range(args, begin * length, std::min(end * length, args.item_count), strays[begin]);
  });
  for (size_t task = 1; task < strays.size(); ++task)
    strays[0].insert(strays[0].end(), strays[task].begin(), strays[task].end());
  return std::move(strays[0]);
}

}  // namespace shardtensor::internal::cpu
