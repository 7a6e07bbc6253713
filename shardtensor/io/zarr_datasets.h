#pragma once

// A *data set* is a Zarr group that follows xarray's rules: every dimension has a name and one
// length, and some arrays are the coordinates of the others.

#include <string>
#include <vector>

#include "shardtensor/io/consolidated_group.h"
#include "shardtensor/io/store.h"

namespace shardtensor::internal {

/// Returns the entries of `arrays` and then of `options.coordinates`, which `check_named_arrays`
/// has passed. Each has its key as its name, and the chunks that the options ask for, if any.
/// `lengths` are those of the dimensions that the group has already. Throws if xarray would not
/// open the result.
std::vector<StoredEntry> dataset_entries(const std::vector<NamedArray>& arrays,
                                         const WriteOptions& options,
                                         const LengthsByDimension& lengths = {});

/// Returns the key under which the Zarr group at `path` has an array that was saved as `member`, or
/// else `member` itself.
std::string stored_member_name(const std::string& path, const std::string& member);

}  // namespace shardtensor::internal
