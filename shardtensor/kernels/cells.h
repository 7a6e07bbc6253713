#pragma once

// This header turns the function of a `map` or `stencil` into a loop for each device. The GPU's
// launch itself is in <shardtensor/cuda.h>.

#include <algorithm>
#include <bit>
#include <cstddef>
#include <cstdint>
#include <optional>
#include <type_traits>
#include <typeinfo>
#include <utility>

#include "shardtensor/kernels/row_loops.h"

namespace shardtensor::internal {

/// A geometry spreads GPU threads along a row (x), across rows (y) and across planes (z). One
/// thread may handle several rows and planes.
struct Geometry {
  explicit Geometry(const Rows& rows) {
    constexpr int64_t kThreads = 256;
    constexpr int64_t kMostBlocks = 65535;
    while (block_x < kThreads && block_x < rows.length) block_x *= 2;
    block_y = static_cast<unsigned>(kThreads / block_x);
    grid_x = static_cast<unsigned>(ceil_div(rows.length, block_x));
    grid_y = static_cast<unsigned>(std::min(ceil_div(rows.count, block_y), kMostBlocks));
    grid_z = static_cast<unsigned>(std::min(rows.planes, kMostBlocks));
  }

  unsigned block_x = 1;
  unsigned block_y;
  unsigned grid_x;
  unsigned grid_y;
  unsigned grid_z;
};

/// This is NaN, written so that no compiler objects to it under -ffast-math.
inline constexpr float kUnsetCell = std::bit_cast<float>(0x7fc00000U);

/// This is the body of each GPU thread. `Read::at(reader)` makes an argument of `fn`.
template <typename T, typename Read, typename Fn, size_t... kInputs>
struct Cells {
  SHARDTENSOR_FN void operator()(int64_t x, int64_t first_y, int64_t first_z, int64_t threads_y,
                                 int64_t threads_z) const {
    if (x >= length) return;
    for (int64_t z = first_z; z < planes; z += threads_z) {
      for (int64_t y = first_y; y < count; y += threads_y) {
        StrayRead stray;
        *cell(0, x, y, z) = static_cast<T>(fn(Read::at(reader(kInputs, x, y, z, stray))...));
        if (stray.reads == 0) continue;
        *report = stray.input + 1;
        // Other ranks may get this cell before they hear of the error.
        if constexpr (std::is_floating_point_v<T>) *cell(0, x, y, z) = static_cast<T>(kUnsetCell);
      }
    }
  }

  SHARDTENSOR_FN T* cell(size_t index, int64_t x, int64_t y, int64_t z) const {
    const Rows::Operand& operand = operands[index];
    return static_cast<T*>(operand.data) + z * operand.plane_step + y * operand.row_step +
           x * operand.step;
  }

  SHARDTENSOR_FN NeighborReader<T> reader(size_t input, int64_t x, int64_t y, int64_t z,
                                          StrayRead& stray) const {
    const Reach& reach = reaches[Read::kReadsNeighbors ? input : 0];
    return {cell(input + 1, x, y, z), &reach, reach.strides[kMaxDims - 1], nullptr, &stray};
  }

  Fn fn;
  int64_t length;
  int64_t count;
  int64_t planes;
  Rows::Operand operands[sizeof...(kInputs) + 1];
  Reach reaches[Read::kReadsNeighbors && sizeof...(kInputs) != 0 ? sizeof...(kInputs) : 1];
  volatile int* report;
};

/// This template is specialised, with `launch(geometry, cells, stream)`, for the functions that a
/// GPU can run.
template <typename Fn, typename = void>
struct GpuLauncher : std::false_type {};

template <typename T, typename Read, typename Fn, size_t... kInputs>
void launch_cells(const Rows& rows, const Neighbors& neighbors, const Fn& fn) {
  Cells<T, Read, Fn, kInputs...> cells = {fn,
                                          rows.length,
                                          rows.count,
                                          rows.planes,
                                          {rows.operands[0], rows.operands[kInputs + 1]...},
                                          {},
                                          neighbors.gpu_report};
  if constexpr (Read::kReadsNeighbors)
    std::copy_n(neighbors.reaches, sizeof...(kInputs), cells.reaches);
  GpuLauncher<Fn>::launch(Geometry(rows), cells, rows.stream);
}

using RowKernel = KernelRef<Neighbors&>;

/// This struct holds each device's loops around one function of the user's.
struct Kernels {
  RowKernel on_cpu;
  std::optional<RowKernel> on_gpu;
  /// This is a hash of the function's type, for the lineage of the output.
  uint64_t function_hash;
};

/// Returns a hash of a type that is the same in every process of one program, or 0 without RTTI. It
/// is computed once. The names that are known at compile time would not do, since GCC gives the
/// same to all the lambdas of one function that have the same parameters.
template <typename Fn>
uint64_t hash_of_type() {
#ifdef __cpp_rtti
  static const uint64_t value = [] {
    // This is FNV-1a.
    uint64_t hash = 0xcbf29ce484222325;
    for (const char* letter = typeid(Fn).name(); *letter != '\0'; ++letter)
      hash = (hash ^ static_cast<unsigned char>(*letter)) * 0x100000001b3;
    return hash;
  }();
  return value;
#else
  return 0;
#endif
}

/// Calls `run` with the loops that set each cell to `fn` of what `Read` makes of the inputs' cells.
template <typename T, typename Read, typename Fn, typename Run, size_t... kInputs>
void with_kernels(Fn& fn, std::index_sequence<kInputs...> /*inputs*/, Run run) {
  const auto on_cpu = [&fn](const Rows& rows, Neighbors& neighbors) {
    RowLoops<T, Read, Fn, kInputs...>::run(rows, fn, neighbors);
  };
  using Plain = std::remove_cvref_t<Fn>;
  if constexpr (GpuLauncher<Plain>::value) {
    const auto on_gpu = [&fn](const Rows& rows, Neighbors& neighbors) {
      launch_cells<T, Read, Plain, kInputs...>(rows, neighbors, fn);
    };
    run(Kernels{RowKernel(on_cpu), RowKernel(on_gpu), hash_of_type<Plain>()});
  } else {
    run(Kernels{RowKernel(on_cpu), std::nullopt, hash_of_type<Plain>()});
  }
}

}  // namespace shardtensor::internal
