#pragma once

#include "shardtensor/base/region.h"

namespace shardtensor::internal {

/// Converts between regions of one shape that do not overlap. Integers wrap. Floating-point values
/// round once or, going to integers, truncate and saturate, with NaN as 0. Imaginary parts are
/// dropped.
void cast(const Region& to, const Region& from);

}  // namespace shardtensor::internal
