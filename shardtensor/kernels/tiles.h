#pragma once

#include <absl/functional/function_ref.h>

#include "shardtensor/base/box.h"

namespace shardtensor::internal {

/// Returns the largest tile of `shape` that is a row-major run of at most `most` elements. The tile
/// has at least one element.
Shape run_within(const Shape& shape, int64_t most);

/// Calls `fn`, in row-major order, on the boxes of shape `tile` that make up `box`. The last along
/// each dimension may be shorter.
void for_each_tile_of(const Box& box, const Shape& tile, absl::FunctionRef<void(const Box&)> fn);

}  // namespace shardtensor::internal
