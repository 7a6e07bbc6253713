#pragma once

// Some reads cannot go straight to their target, and pass through a buffer of bounded size.

#include <absl/functional/function_ref.h>

#include "shardtensor/base/strided/region.h"

namespace shardtensor::internal {

inline constexpr int64_t kMaxStagedReadBytes = 32 << 20;

/// A function of this type reads a box of an array into a region of that shape.
using BoxReader = absl::FunctionRef<void(const Box&, const Region&)>;

/// Calls `read` on each half of `box`, which has several elements, and on that half of `to`. It
/// cuts the outermost dimension that it can.
void read_in_halves(const Box& box, const Region& to, BoxReader read);

/// Reads `box` into any region, with a function that needs compact regions that are not empty.
void read_through_compact(const Box& box, const Region& to, BoxReader read);

}  // namespace shardtensor::internal
