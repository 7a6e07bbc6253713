#pragma once

// This header spreads the cells of `for_each_cell` over a GPU's threads. The launch itself is in
// <shardtensor/cuda.h>.

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <type_traits>

#include "shardtensor/stencil/bindings.h"

namespace shardtensor::internal {

/// A geometry spreads GPU threads along a row (x), across rows (y) and across planes (z). One
/// thread may handle several cells in each direction.
struct Geometry {
  static constexpr int64_t kBlockThreads = 256;

  /// There are no more than `most_threads`, which is at least one block's worth.
  Geometry(const Rows& rows, int64_t most_threads) {
    while (block_x < kBlockThreads && block_x < rows.length) block_x *= 2;
    block_y = static_cast<unsigned>(kBlockThreads / block_x);
    int64_t spare_blocks = most_threads / kBlockThreads;
    const auto take = [&](int64_t wanted, int64_t hardware_limit) {
      const int64_t blocks = std::min({wanted, hardware_limit, spare_blocks});
      spare_blocks /= blocks;
      return static_cast<unsigned>(blocks);
    };
    grid_x = take(ceil_div(rows.length, block_x), INT32_MAX);
    grid_y = take(ceil_div(rows.count, block_y), UINT16_MAX);
    grid_z = take(rows.planes, UINT16_MAX);
  }

  unsigned block_x = 1;
  unsigned block_y;
  unsigned grid_x;
  unsigned grid_y;
  unsigned grid_z;
};

/// This is a position or a count of threads or cells, along the three directions of a `Geometry`.
struct GridPoint {
  int64_t x;
  int64_t y;
  int64_t z;
};

/// This is NaN, written so that no compiler objects to it under -ffast-math.
inline constexpr float kUnsetCell = std::bit_cast<float>(0x7fc00000U);

/// This is the body of each GPU thread. `Bs` are the `Bound` parameters of `Fn`.
template <typename Fn, typename... Bs>
class GpuCells {
 public:
  GpuCells(const Rows& rows, const Fn& fn, const LoopRequest& request)
      : fn_(fn), cells_{rows.length, rows.count, rows.planes}, report_(request.gpu_report) {
    std::copy_n(rows.operands, sizeof...(Bs), operands_);
    std::copy_n(rows.indices, Call::kIndexDims, indices_);
    std::copy_n(request.reaches, Call::kReaches, reaches_);
  }

  SHARDTENSOR_FN void operator()(const GridPoint& thread, const GridPoint& threads) const {
    const int64_t number = (thread.z * threads.y + thread.y) * threads.x + thread.x;
    for (int64_t z = thread.z; z < cells_.z; z += threads.z) {
      for (int64_t y = thread.y; y < cells_.y; y += threads.y) {
        for (int64_t x = thread.x; x < cells_.x; x += threads.x) run_cell({x, y, z}, number);
      }
    }
  }

 private:
  using Call = CellCall<Bs...>;
  static constexpr int kIndices = Call::kIndexDims > 0 ? Call::kIndexDims : 1;

  SHARDTENSOR_FN void run_cell(const GridPoint& cell, int64_t thread) const {
    int64_t index[kIndices] = {};
    if constexpr (Call::kIndexDims != 0) {
      for (int dim = 0; dim < kIndices; ++dim)
        index[dim] = indices_[dim].first + distance(indices_[dim], cell);
    }
    StrayRead stray;
    const typename Call::Cursors cursors = {{cursor<Bs>(cell, thread, index, stray)...}};
    Call::store(cursors, Call::evaluate(fn_, cursors));
    if (stray.reads == 0) return;
    *report_ = stray.input + 1;
    // Other ranks may get this cell before they hear of the error.
    (unset<Bs>(cursors.at[Bs::kPosition]), ...);
  }

  template <typename Steps>
  SHARDTENSOR_FN static int64_t distance(const Steps& steps, const GridPoint& cell) {
    return cell.x * steps.step + cell.y * steps.row_step + cell.z * steps.plane_step;
  }

  template <typename B>
  SHARDTENSOR_FN Cursor cursor(const GridPoint& cell, int64_t thread, int64_t* index,
                               StrayRead& stray) const {
    const Rows::Operand& operand = operands_[B::kPosition];
    Cursor result = {index, 1, nullptr, 0, nullptr, &stray};
    if constexpr (B::kRole != Role::kIndex) {
      result.cell = static_cast<typename B::Element*>(operand.data) +
                    (B::kRole == Role::kReduce ? thread : distance(operand, cell));
      result.component_step = operand.component_step;
    }
    if constexpr (B::kRole == Role::kReadAround) {
      result.reach = &reaches_[B::kReach];
      result.last_stride = result.reach->strides[kMaxDims - 1];
    }
    return result;
  }

  template <typename B>
  SHARDTENSOR_FN static void unset(const Cursor& cursor) {
    using T = typename B::Element;
    if constexpr (B::kIsStored && std::is_floating_point_v<T>) {
      for (int component = 0; component < B::kArrays; ++component)
        *cursor.address<T>(component) = static_cast<T>(kUnsetCell);
    }
  }

  Fn fn_;
  GridPoint cells_;
  volatile int* report_;
  Rows::Operand operands_[sizeof...(Bs)];
  Rows::Index indices_[kIndices] = {};
  Reach reaches_[Call::kReaches > 0 ? Call::kReaches : 1] = {};
};

/// This template is specialised, with `launch(geometry, cells, stream)`, for the functions that a
/// GPU can run.
template <typename Fn, typename = void>
struct GpuLauncher : std::false_type {};

}  // namespace shardtensor::internal
