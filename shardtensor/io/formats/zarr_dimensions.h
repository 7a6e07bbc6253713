#pragma once

// xarray opens a Zarr group only if every dimension has a name, each name has one length within
// the group, and no scalar has a dimension's name.

#include <span>
#include <vector>

#include "shardtensor/io/arrays.h"

namespace shardtensor::internal {

/// Names the dimensions of the arrays and texts among `entries` so that xarray opens them. A
/// missing name becomes "dim_0", "dim_1" and so on, and a name that would clash gets the length
/// appended, as in "dim_0_64". The names in `existing`, which are stored already, stay as they are.
void name_dimensions_for_xarray(std::span<StoredEntry> entries,
                                const std::vector<StoredEntry>& existing = {});

/// Returns whether an array has no names of dimensions but such default ones.
bool has_only_default_dimensions(const StoredEntry& array);

}  // namespace shardtensor::internal
