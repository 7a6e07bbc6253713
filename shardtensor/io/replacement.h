#pragma once

// A save replaces only what is of its own kind, and deletes nothing else. These checks enforce
// that.

#include <string>

#include "shardtensor/io/array_writer.h"

namespace shardtensor::internal {

/// Throws unless `path` is free, or has an array of that format and nothing more. The group in
/// which `save` puts a lone array counts as that array.
void check_array_replaceable(const std::string& path, Format format);

/// Checks likewise for `save`, which also replaces a data set that one save has written, and can
/// update the consolidated metadata of the group that `path` is in.
void check_save_replaceable(const std::string& path, Format format);

/// Throws unless `path` is free, or has a Zarr series and nothing more.
void check_series_replaceable(const std::string& path);

/// Throws unless `path` is free, or has a checkpoint and nothing more.
void check_checkpoint_replaceable(const std::string& path);

/// Returns the absolute path of what a save to `path` replaces, with all links followed.
std::string replaced_path(const std::string& path);

}  // namespace shardtensor::internal
