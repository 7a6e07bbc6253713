#pragma once

// These are the CPU's loops for `map` and `stencil`. They are compiled into the user's file, around
// the user's function, and set their own optimisation so that plain -O2 is enough.

#include <array>
#include <cstddef>
#include <cstdint>
#include <type_traits>
#include <utility>

#include "shardtensor/base/host_device.h"
#include "shardtensor/kernels/cpu/sweep.h"
#include "shardtensor/kernels/neighbor_reads.h"
#include "shardtensor/kernels/offset_probe.h"

// The user's helpers are inlined and their small loops unrolled. A fused multiply-add rounds
// differently, so the loops use none unless the whole file may.
#if defined(__clang__) || defined(__CUDACC__) || !defined(__OPTIMIZE__)
#define SHARDTENSOR_ROW_LOOP __attribute__((flatten, noinline))
#define SHARDTENSOR_AVX2 "avx2"
#elif defined(__FP_FAST_FMA)
#define SHARDTENSOR_ROW_LOOP __attribute__((flatten, noinline, optimize("O3")))
#define SHARDTENSOR_AVX2 "avx2"
#else
#define SHARDTENSOR_ROW_LOOP __attribute__((flatten, noinline, optimize("O3", "fp-contract=off")))
#define SHARDTENSOR_AVX2 "avx2,fma"
#endif

// Clang needs no pragma, since it checks for overlap at run time. Its own would warn about loops
// that stay scalar.
#ifdef __clang__
#define SHARDTENSOR_INDEPENDENT_ITERATIONS
#else
#define SHARDTENSOR_INDEPENDENT_ITERATIONS _Pragma("GCC ivdep")
#endif

// A file that is built for any x86-64 also gets the dense loops in wider vectors. Clang cannot be
// kept from fusing multiply-adds in AVX-512.
#if defined(__x86_64__) && !defined(__CUDACC__) && defined(__OPTIMIZE__)
#ifndef __AVX2__
#define SHARDTENSOR_AVX2_COPY
#endif
#ifndef __clang__
#define SHARDTENSOR_AVX512_COPY
#define SHARDTENSOR_AVX512 "avx512f,avx512vl,avx512bw,avx512dq,fma,prefer-vector-width=512"
#endif
#endif

namespace shardtensor::internal {

/// This struct tells a stencil's loops about its inputs, and selects the loop to run. The CPU runs
/// the unchecked loops unless `stray` or `probed` is set. `map` leaves the struct empty.
struct Neighbors {
  const Reach* reaches = nullptr;
  /// The checked loop stops at the first cell with a stray read, and describes that here.
  StrayRead* stray = nullptr;
  /// The probe runs the function for the first cell, and stores one result per input here.
  ProbedOffsets* probed = nullptr;
  /// The probe sets this if the function has no side effects.
  bool is_pure = false;
  /// A GPU that meets a stray read stores 1 more than the input's position here.
  volatile int* gpu_report = nullptr;
};

/// A copy of a small function keeps its captures in registers, safe from the loop's stores.
template <typename Fn>
using Held = std::conditional_t<std::is_trivially_copyable_v<Fn> && sizeof(std::decay_t<Fn>) <= 256,
                                Fn, Fn&>;

/// These loops set each output cell to the result of `Fn`. Its arguments are what `Read::at` makes
/// of a `NeighborReader` on each input's cell.
template <typename T, typename Read, typename Fn, size_t... kInputs>
class RowLoops {
 public:
  static void run(const Rows& rows, Fn& fn, Neighbors& neighbors) {
    if constexpr (Read::kReadsNeighbors) {
      if (neighbors.probed != nullptr) return probe(rows, fn, neighbors);
      if (neighbors.stray != nullptr) return checked(rows, fn, neighbors);
      // Knowing the last stride saves registers, and is worth a loop of its own.
      if (rows.is_dense && rows.is_row_major) return run_dense<true>(rows, fn, neighbors.reaches);
    }
    rows.is_dense ? run_dense<false>(rows, fn, neighbors.reaches)
                  : strided(rows, fn, neighbors.reaches);
  }

 private:
  static_assert(sizeof...(kInputs) < kMaxOperands, "too many input fields");

  template <bool kIsRowMajor>
  static void run_dense(const Rows& rows, Fn& fn, const Reach* reaches) {
#ifdef SHARDTENSOR_AVX512_COPY
    // Short rows would spend their time on remainders. The processors that lack VBMI2 are those
    // that lower their clock for 512-bit vectors.
    if constexpr (std::is_arithmetic_v<T>) {
      if (rows.length * sizeof(T) >= 512 && __builtin_cpu_supports("avx512vbmi2"))
        return dense_avx512<kIsRowMajor>(rows, fn, reaches);
    }
#endif
#ifdef SHARDTENSOR_AVX2_COPY
    if (!__builtin_cpu_supports("avx2") || !__builtin_cpu_supports("fma"))
      return dense<false>(rows, fn, reaches);
    if constexpr (std::is_arithmetic_v<T>) {
      dense_avx2_fma<kIsRowMajor>(rows, fn, reaches);
    } else {
      dense_avx2<kIsRowMajor>(rows, fn, reaches);
    }
#else
    dense<kIsRowMajor>(rows, fn, reaches);
#endif
  }

  SHARDTENSOR_ROW_LOOP static void strided(const Rows& rows, Fn& fn, const Reach* reaches) {
    loop<false, false>(rows, fn, reaches, nullptr);
  }

  template <bool kIsRowMajor>
  SHARDTENSOR_ROW_LOOP static void dense(const Rows& rows, Fn& fn, const Reach* reaches) {
    loop<true, kIsRowMajor>(rows, fn, reaches, nullptr);
  }

#ifdef SHARDTENSOR_AVX2_COPY
  // The FMA target makes `std::fma` one instruction. GCC 12 would also fuse the products of complex
  // numbers, whatever it is told, so those use `dense_avx2` instead.
  template <bool kIsRowMajor>
  SHARDTENSOR_ROW_LOOP __attribute__((target(SHARDTENSOR_AVX2))) static void dense_avx2_fma(
      const Rows& rows, Fn& fn, const Reach* reaches) {
    loop<true, kIsRowMajor>(rows, fn, reaches, nullptr);
  }

  template <bool kIsRowMajor>
  SHARDTENSOR_ROW_LOOP __attribute__((target("avx2"))) static void dense_avx2(
      const Rows& rows, Fn& fn, const Reach* reaches) {
    loop<true, kIsRowMajor>(rows, fn, reaches, nullptr);
  }
#endif

#ifdef SHARDTENSOR_AVX512_COPY
  template <bool kIsRowMajor>
  SHARDTENSOR_ROW_LOOP __attribute__((target(SHARDTENSOR_AVX512))) static void dense_avx512(
      const Rows& rows, Fn& fn, const Reach* reaches) {
    loop<true, kIsRowMajor>(rows, fn, reaches, nullptr);
  }
#endif

  SHARDTENSOR_ROW_LOOP static void checked(const Rows& rows, Fn& fn, const Neighbors& neighbors) {
    StrayRead& stray = *neighbors.stray;
    loop<false, false>(rows, fn, neighbors.reaches, &stray);
  }

  SHARDTENSOR_ROW_LOOP static void probe(const Rows& rows, Fn& fn, Neighbors& neighbors) {
    const Reach* const reaches = neighbors.reaches;
    const auto run_cell =
        [&](std::array<OffsetBounds, sizeof...(kInputs)>& bounds) __attribute__((flatten)) {
          static_cast<void>(fn(Read::at(
              NeighborReader<T>{rows.operands[kInputs + 1].template row<T>(0), reaches + kInputs,
                                reaches[kInputs].strides[kMaxDims - 1], &bounds[kInputs]})...));
        };
    // This loop runs once. GCC unrolls the user's loops in time for the proof only inside another
    // loop.
    for (int64_t cell = 0; cell < rows.length; ++cell)
      neighbors.is_pure =
          probe_offsets(neighbors.probed, run_cell, std::index_sequence<kInputs...>());
  }

  // The compiler may read a local copy ahead of the user's branches, and drops what is not used.
  template <size_t... kSlots>
  SHARDTENSOR_INLINE static Reach copy_of(const Reach* reaches, size_t input,
                                          std::index_sequence<kSlots...> /*slots*/) {
    if constexpr (!Read::kReadsNeighbors) return {};
    const Reach& reach = reaches[input];
    return {{reach.strides[kSlots]...},
            {reach.before[kSlots]...},
            {reach.span[kSlots]...},
            reach.ndim,
            reach.input,
            reach.has_corners};
  }

  // GCC's `flatten` would stop at this function if it were `always_inline`.
  template <bool kIsDense, bool kIsRowMajor>
  __attribute__((flatten)) static void loop(const Rows& rows, Fn& function,
                                            [[maybe_unused]] const Reach* given, StrayRead* stray) {
    Held<Fn> fn = function;
    [[maybe_unused]] const std::array<Reach, sizeof...(kInputs)> reaches = {
        copy_of(given, kInputs, std::make_index_sequence<kMaxDims>())...};
    const std::array<int64_t, sizeof...(kInputs) + 1> steps = {
        kIsDense ? 1 : rows.operands[0].step, (kIsDense ? 1 : rows.operands[kInputs + 1].step)...};
    const int64_t length = rows.length;
    for (int64_t row = 0; row < rows.count; ++row) {
      T* const out = rows.operands[0].row<T>(row);
      [[maybe_unused]] const std::array<const T*, sizeof...(kInputs)> in = {
          rows.operands[kInputs + 1].template row<T>(row)...};
      SHARDTENSOR_INDEPENDENT_ITERATIONS
      for (int64_t i = 0; i < length; ++i) {
        const auto value = static_cast<T>(fn(Read::at(NeighborReader<T>{
            in[kInputs] + i * steps[kInputs + 1], &reaches[kInputs],
            kIsRowMajor ? 1 : reaches[kInputs].strides[kMaxDims - 1], nullptr, stray})...));
        if (stray != nullptr && stray->reads != 0) return;
        out[i * steps[0]] = value;
      }
    }
  }
};

}  // namespace shardtensor::internal
