#pragma once

#include <absl/functional/function_ref.h>

#include "shardtensor/base/box.h"
#include "shardtensor/planner/routes/chunk_grid.h"

namespace shardtensor::internal {

/// One rank reads at most this many chunks in one call, so that absurd metadata fails at once
/// instead of after hours.
inline constexpr int64_t kMaxChunksPerRead = 1 << 24;

// These return a chunk shape of at most `bytes`. The first has nearly equal sides, and the second
// makes each chunk contiguous in a row-major file.
Shape even_chunks(const Shape& shape, int64_t item_bytes, int64_t bytes);
Shape contiguous_chunks(const Shape& shape, int64_t item_bytes, int64_t bytes);

/// Calls `fn` on each number below `count`, on this rank's cores, and rethrows the first error.
/// Each call is taken to need `bytes` of memory, and there are few enough threads to need about 64
/// MiB in all. Calls that mostly wait can count on at least `min_cores` cores.
void for_each_on_threads(int64_t count, int64_t bytes, absl::FunctionRef<void(int64_t)> fn,
                         int min_cores = 1);

}  // namespace shardtensor::internal
