#pragma once

// The probe finds out at which offsets a stencil's function can read, with the optimiser's help.
// Where the optimiser proves nothing, as at -O0, the answer is "anywhere", and the checked loop
// runs.

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "shardtensor/base/host_device.h"
#include "shardtensor/stencil/neighbor_reads.h"

namespace shardtensor::internal {

/// Returns the least number up to 8 that the compiler knows `value` never to exceed, or else a huge
/// number. It has no branch, since a compiler that copied this code into the branches of the user's
/// function would know too much.
template <int64_t... kBounds>
SHARDTENSOR_INLINE int64_t known_bound(int64_t value,
                                       std::integer_sequence<int64_t, kBounds...> /*bounds*/) {
  const int64_t proved = (0 + ... + (__builtin_constant_p(value <= kBounds) & (value <= kBounds)));
  return int64_t{sizeof...(kBounds)} - proved + (int64_t{proved == 0} << 62);
}

template <size_t... kDims>
SHARDTENSOR_INLINE OffsetBounds known_bounds(const OffsetBounds& seen,
                                             std::index_sequence<kDims...> /*dims*/) {
  constexpr auto kBounds = std::make_integer_sequence<int64_t, 9>();
  return {{known_bound(seen.before[kDims], kBounds)...},
          {known_bound(seen.after[kDims], kBounds)...},
          known_bound(seen.offsets, kBounds),
          known_bound(seen.spare_dims, kBounds),
          known_bound(seen.moves, kBounds)};
}

/// This struct holds what a probe finds out about one input.
struct ProbedOffsets {
  /// These bounds hold on every branch and for all data.
  OffsetBounds possible;
  /// These bounds hold for the cell that was probed. Storing them makes the compiler compute each
  /// offset, and so call `probed_cell` for every value that an offset depends on.
  OffsetBounds seen;
};

/// Returns a number that depends on every offset. It is a function of its own so that the compiler
/// works out whether calling it has an effect.
template <size_t kInputCount, typename RunCell>
__attribute__((flatten, noinline)) int64_t sum_of_bounds(const RunCell& run_cell) {
  std::array<OffsetBounds, kInputCount> seen = {};
  run_cell(seen);
  int64_t sum = 0;
  for (const OffsetBounds& bounds : seen) {
    for (int dim = 0; dim < OffsetBounds::kDims; ++dim)
      sum += bounds.before[dim] + bounds.after[dim];
    sum += bounds.offsets + bounds.spare_dims + bounds.moves;
  }
  return sum;
}

/// Calls `run_cell(bounds)`, which runs the function for one cell and drops its result. Returns
/// whether the compiler knows that a second call would do the same, which rules out a counter or
/// `rand`.
template <typename RunCell, size_t... kInputs>
__attribute__((flatten)) bool probe_offsets(ProbedOffsets* results, const RunCell& run_cell,
                                            std::index_sequence<kInputs...> /*inputs*/) {
  constexpr size_t kCount = sizeof...(kInputs);
  const int64_t first_sum = sum_of_bounds<kCount>(run_cell);
  const int64_t second_sum = sum_of_bounds<kCount>(run_cell);
  // A const variable would be initialised before the optimiser has run, and so always to false.
  bool is_pure = __builtin_constant_p(first_sum == second_sum);

  std::array<OffsetBounds, kCount> seen = {};
  try {
    run_cell(seen);
  } catch (...) {
    // The bounds have to cover the reads on paths that end in an exception too.
    is_pure = false;
  }
  constexpr auto kDims = std::make_index_sequence<OffsetBounds::kDims>();
  ((results[kInputs] = {known_bounds(seen[kInputs], kDims), seen[kInputs]}), ...);
  return is_pure;
}

}  // namespace shardtensor::internal
