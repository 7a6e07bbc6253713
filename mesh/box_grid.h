#pragma once

#include <vector>

#include "shardtensor/base/box.h"
#include "shardtensor/mesh/layout.h"

namespace shardtensor::internal {

/// Returns the layout in which each world rank holds its box, with axis d sharding dimension d. A
/// box with no dimensions leaves its rank out, and an empty box may get another offset. Throws an
/// error that names `operation` unless the boxes are the cells of a grid that begins at index 0.
Layout layout_of_boxes(const char* operation, const std::vector<Box>& boxes);

}  // namespace shardtensor::internal
