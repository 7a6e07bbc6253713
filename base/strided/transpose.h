#pragma once

#include "shardtensor/base/strided/copy.h"
#include "shardtensor/base/strided/walk.h"

namespace shardtensor::internal {

/// Whether this CPU has vector code for a tile like this of 4-byte elements: one whose source runs
/// down its columns and whose target runs along its rows.
bool can_transpose(const Tile& tile);

/// Copies such a tile, of any size.
void transpose_words(const Tile& tile, Stores stores);

}  // namespace shardtensor::internal
