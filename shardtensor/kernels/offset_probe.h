#pragma once

// Finds out at which offsets a stencil's function can read, with the optimiser's help. Where the
// optimiser proves nothing, as at -O0, the answer is "anywhere", and the checked loop runs.

#include <array>
#include <cstddef>
#include <cstdint>
#include <utility>

#include "shardtensor/base/host_device.h"
#include "shardtensor/kernels/neighbor_reads.h"

namespace shardtensor::internal {

/// The least number up to 8 that the compiler knows `value` never to exceed, or else a huge one.
/// It has no branch, since a compiler that copied this code into the branches of the user's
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

/// What a probe finds out about one input.
struct ProbedOffsets {
  /// Bounds that hold on every branch and for all data.
  OffsetBounds possible;
  /// The bounds for the cell that was probed. Storing them makes the compiler compute each offset,
  /// and so call `probed_cell` for every value that one depends on.
  OffsetBounds seen;
};

/// Calls `run_cell(bounds)`, which runs the function for one cell and drops its result. Returns
/// whether the compiler knows that the function writes no memory, as a counter or `rand` would.
template <typename RunCell, size_t... kInputs>
__attribute__((flatten)) bool probe_offsets(ProbedOffsets* results, const RunCell& run_cell,
                                            std::index_sequence<kInputs...> /*inputs*/) {
  std::array<OffsetBounds, sizeof...(kInputs)> seen = {};
  // For all that the compiler knows, any write can change this byte.
  const auto* anywhere = reinterpret_cast<const unsigned char*>(results);
  asm("" : "+r"(anywhere));
  const unsigned char before = *anywhere;
  run_cell(seen);
  const bool is_unchanged = *anywhere == before;
  // A const variable would be initialised before the optimiser has run, and so always to false.
  bool is_pure = __builtin_constant_p(is_unchanged);
  ((results[kInputs] = {known_bounds(seen[kInputs],
                                     std::make_index_sequence<OffsetBounds::kDims>()),
                        seen[kInputs]}),
   ...);
  return is_pure;
}

}  // namespace shardtensor::internal
