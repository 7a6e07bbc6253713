#pragma once

#include "shardtensor/base/strided/walk.h"

namespace shardtensor::internal::cpu {

/// Copies a tile whose elements have `item` bytes. It suits tiles that are a few columns wide, for
/// which `copy` would take too long to start.
void copy_tile(int64_t item, const Tile& tile);

}  // namespace shardtensor::internal::cpu
