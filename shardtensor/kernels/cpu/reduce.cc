#include <algorithm>
#include <cstdlib>

#include "shardtensor/base/strided/combine.h"
#include "shardtensor/base/strided/copy.h"
#include "shardtensor/base/strided/element_math.h"
#include "shardtensor/kernels/cpu/dense_loops.h"
#include "shardtensor/kernels/cpu/kernels.h"
#include "shardtensor/kernels/cpu/threads.h"
#include "shardtensor/kernels/cpu/tiling.h"

namespace shardtensor::internal::cpu {
namespace {

// A large reduction is cut into parts by its shape alone, so that threads cannot change its bits.
constexpr int64_t kLeastPart = 1 << 17;
constexpr int64_t kMostParts = 64;

template <ReduceOp kOp, typename T, typename Term>
void fold(int64_t count, void* total, const void* terms) {
  const auto* in = static_cast<const Term*>(terms);
  T result = in[0];
  for (int64_t i = 1; i < count; ++i) result = combined<kOp, T>(result, in[i]);
  *static_cast<T*>(total) = combined<kOp>(*static_cast<T*>(total), result);
}

template <ReduceOp kOp, typename T, typename Term>
void fold_rows(int64_t rows, int64_t columns, int64_t row_step, void* total, const void* terms) {
  for (int64_t row = 0; row < rows; ++row)
    fold<kOp, T, Term>(columns, total, static_cast<const std::byte*>(terms) + row * row_step);
}

template <ReduceOp kOp, typename T, typename Term>
void accumulate(int64_t count, void* totals, const void* terms) {
  auto* __restrict out = static_cast<T*>(totals);
  const auto* __restrict in = static_cast<const Term*>(terms);
  for (int64_t i = 0; i < count; ++i) out[i] = combined<kOp, T>(out[i], in[i]);
}

template <typename T, typename Term = T>
ReduceLoops scalar_reduce_loops_of(ReduceOp op) {
  return dispatch_op(op, [](auto chosen) {
    return ReduceLoops{&fold<chosen(), T, Term>, &accumulate<chosen(), T, Term>,
                       &fold_rows<chosen(), T, Term>};
  });
}

ReduceLoops scalar_reduce_loops(ReduceOp op, DType wide) {
  return dispatch_element(wide,
                          [op]<typename T>(T) { return scalar_reduce_loops_of<Widest<T>>(op); });
}

void reduce_serially(ReduceOp op, const Region& totals, const Region& terms) {
  DType working = totals.dtype == widest(terms.dtype) ? working_dtype(terms.dtype) : totals.dtype;
  ReduceLoops loops = vector_reduce_loops(op, working);
  if (loops.fold == nullptr) {
    working = totals.dtype;
    loops = scalar_reduce_loops(op, working);
  }
  const int64_t item = item_size(working);
  const int64_t total_item = item_size(totals.dtype);
  Tiling tiling(std::array<Region, 2>{expanded(totals, terms.shape), terms}, 1);
  const bool is_in_place =
      working == terms.dtype && tiling.step_of(1) == item && tiling.has_long_rows();
  if (is_in_place) tiling.enlarge();
  StagingBuffer staging(working, terms.dtype);
  for (int64_t tile_index = 0; tile_index < tiling.count(); ++tile_index) {
    const Tiling::JointTile tile = tiling.at(tile_index);
    const Tile::Operand& out = tile.operands[0];
    const auto* in =
        is_in_place ? tile.operands[1].data : static_cast<const std::byte*>(staging.read(tile, 1));
    const int64_t row_step = is_in_place ? tile.operands[1].row_step : tile.columns * item;
    if (out.step == 0 && out.row_step == 0) {
      is_in_place ? loops.fold_rows(tile.rows, tile.columns, row_step, out.data, in)
                  : loops.fold(tile.rows * tile.columns, out.data, in);
      continue;
    }
    for (int64_t row = 0; row < tile.rows; ++row, in += row_step) {
      if (out.step == 0 || out.step == total_item) {
        (out.step == 0 ? loops.fold : loops.accumulate)(tile.columns, out.at<std::byte>(row), in);
        continue;
      }
      for (int64_t i = 0; i < tile.columns; ++i)
        loops.accumulate(1, out.at<std::byte>(row, i), in + i * item);
    }
  }
}

// Returns the dimension with the largest stride.
int outermost_dim(const Tensor& tensor) {
  int outermost = 0;
  const auto reach = [&](int dim) {
    return tensor.shape()[dim] > 1 ? std::abs(tensor.strides()[dim]) : -1;
  };
  for (int dim = 1; dim < tensor.ndim(); ++dim) {
    if (reach(dim) > reach(outermost)) outermost = dim;
  }
  return outermost;
}

template <typename T>
void scan_tile(const Tiling::JointTile& tile, T* out, const T* in) {
  const Tile::Operand& totals = tile.operands[2];
  for (int64_t row = 0; row < tile.rows; ++row, in += tile.columns, out += tile.columns) {
    if (totals.step == 0) {
      T total = *totals.at<T>(row);
      for (int64_t i = 0; i < tile.columns; ++i)
        out[i] = total = combined<ReduceOp::kSum>(total, in[i]);
      *totals.at<T>(row) = total;
      continue;
    }
    for (int64_t i = 0; i < tile.columns; ++i) {
      T& total = *totals.at<T>(row, i);
      out[i] = total = combined<ReduceOp::kSum>(total, in[i]);
    }
  }
}

}  // namespace

ReduceLoops reduce_loops(ReduceOp op, DType terms) {
  const ReduceLoops loops = vector_reduce_loops(op, terms);
  if (loops.fold != nullptr) return loops;
  return terms == DType::kFloat32 ? scalar_reduce_loops_of<double, float>(op)
                                  : scalar_reduce_loops(op, terms);
}

void reduce_into(ReduceOp op, const Tensor& totals, const Tensor& terms) {
  if (terms.numel() < 2 * kLeastPart) return reduce_serially(op, totals.region(), terms.region());
  const int dim = outermost_dim(terms);
  const bool is_kept = totals.shape()[dim] != 1;
  const int64_t affordable = is_kept ? kMostParts : terms.numel() / totals.numel() / 128;
  const int64_t parts =
      std::min({terms.shape()[dim], terms.numel() / kLeastPart, kMostParts, affordable});
  if (parts < 2) return reduce_serially(op, totals.region(), terms.region());

  const Tensor shares =
      is_kept ? totals : Tensor::empty(with_extent(totals.shape(), dim, parts), totals.dtype());
  if (!is_kept) fill(shares.region(), identity(op, totals.dtype()));
  parallel_for(parts, terms.numel(), [&](int64_t begin, int64_t end) {
    for (int64_t part = begin; part < end; ++part) {
      const Region own = terms.region().subregion(part_of(whole(terms.shape()), dim, parts, part));
      if (own.shape.numel() == 0) continue;
      reduce_serially(
          op, shares.region().subregion(part_of(whole(shares.shape()), dim, parts, part)), own);
    }
  });
  if (!is_kept) reduce_serially(op, totals.region(), shares.region());
}

// Tiles come in an order in which every index rises, so each line is visited from its start.
void scan(const Tensor& out, const Tensor& terms, int /*dim*/, const Tensor& start) {
  const Tensor totals = start.clone();
  const Tiling tiling(
      std::array<Region, 3>{out.region(), terms.region(), expanded(totals.region(), out.shape())},
      0);
  StagingBuffer reader(start.dtype(), terms.dtype());
  StagingBuffer results(start.dtype(), out.dtype());
  const Converter writer(out.dtype(), start.dtype());
  dispatch_element(start.dtype(), [&]<typename T>(T) {
    if constexpr (std::is_same_v<T, Widest<T>>) {
      for (int64_t tile_index = 0; tile_index < tiling.count(); ++tile_index) {
        const Tiling::JointTile tile = tiling.at(tile_index);
        scan_tile(tile, static_cast<T*>(results.target(tile, 0)),
                  static_cast<const T*>(reader.read(tile, 1)));
        results.flush(tile, 0, writer);
      }
    }
  });
}

}  // namespace shardtensor::internal::cpu
