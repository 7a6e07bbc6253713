#pragma once

// A save replaces only what is of its own kind, and deletes nothing else. These checks enforce
// that.

#include <string>

#include "shardtensor/io/array_writer.h"

namespace shardtensor::internal {

/// Throws unless `path` is free, or has an array of that format or an earlier save, and nothing
/// more. Its folder may be a group with consolidated metadata only if the caller `updates_group`.
void check_array_replaceable(const std::string& path, Format format, bool updates_group = false);

/// Throws unless `path` is free, or has a Zarr series and nothing more.
void check_series_replaceable(const std::string& path);

/// Throws unless `path` is free, or has a checkpoint and nothing more.
void check_checkpoint_replaceable(const std::string& path);

/// Returns the absolute path of what a save to `path` replaces, with all links followed.
std::string replaced_path(const std::string& path);

}  // namespace shardtensor::internal
