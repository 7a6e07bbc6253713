#pragma once

#include "shardtensor/base/strided/copy.h"
#include "shardtensor/base/strided/walk.h"

namespace shardtensor::internal {

/// Returns whether this CPU has vector code to transpose the tile. That needs 4-byte elements, a
/// source that is dense down its columns, and a target that is dense along its rows.
bool can_transpose(const Tile& tile);

/// Copies a tile, of any size, for which `can_transpose` is true.
void transpose_words(const Tile& tile, Stores stores);

}  // namespace shardtensor::internal
