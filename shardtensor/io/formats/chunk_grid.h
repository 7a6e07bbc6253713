#pragma once

#include <absl/functional/function_ref.h>

#include "shardtensor/base/box.h"

namespace shardtensor::internal {

/// For one rank in one call, so that absurd metadata fails at once instead of after hours.
inline constexpr int64_t kMostChunksPerRead = 1 << 24;

/// Equal chunks over an array. A *place* is a chunk's index along each dimension.
struct ChunkGrid {
  /// The places of the chunks that `box` meets.
  Box places_in(const Box& box) const;
  /// Cut off at the array's ends.
  Box box_at(const Shape& place) const;

  Shape shape;
  Shape chunks;
};

/// Index number `number` of `box`, counted row-major, and the inverse.
Shape index_at(const Box& box, int64_t number);
int64_t number_of(const Box& box, const Shape& index);

// Chunks of at most `bytes`: with nearly equal sides, or such that each is contiguous in a
// row-major file.
Shape even_chunks(const Shape& shape, int64_t item_bytes, int64_t bytes);
Shape contiguous_chunks(const Shape& shape, int64_t item_bytes, int64_t bytes);

/// Calls `fn` on each number below `count`, on this rank's cores, but on few enough that all calls
/// together have about 64 MiB if each has `bytes`. Throws the first error. Calls that mostly wait
/// can ask for `least_cores`.
void for_each_on_threads(int64_t count, int64_t bytes, absl::FunctionRef<void(int64_t)> fn,
                         int least_cores = 1);

}  // namespace shardtensor::internal
