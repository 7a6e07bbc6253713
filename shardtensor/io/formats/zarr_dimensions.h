#pragma once

// xarray opens a Zarr group only if every dimension has a name, each name has one length within
// the group, and no scalar has a dimension's name.

#include <span>

#include "shardtensor/io/arrays.h"
#include "shardtensor/io/consolidated_group.h"

namespace shardtensor::internal {

/// Returns the name that a dimension gets if it has none, unless that name has another length.
std::string default_dimension_name(size_t dim);

/// Names the dimensions of the arrays and texts among `entries` so that xarray opens them. A
/// missing name becomes "dim_0", "dim_1" and so on, and a name that would clash gets the length
/// appended, as in "dim_0_64". `existing` has the dimensions that the outermost group has already.
void name_dimensions_for_xarray(std::span<StoredEntry> entries,
                                const LengthsByDimension& existing = {});

/// Returns whether an array has no names of dimensions but such default ones.
bool has_only_default_dimensions(const StoredEntry& array);

}  // namespace shardtensor::internal
