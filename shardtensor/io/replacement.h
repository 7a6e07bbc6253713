#pragma once

// A save replaces only what is of its own kind, and deletes nothing else. These checks enforce
// that.

#include <string>

#include "shardtensor/io/array_writer.h"

namespace shardtensor::internal {

/// Throws unless `path` is free, or has an array of that format and nothing more.
void check_array_replaceable(const std::string& path, Format format);

/// Throws unless `path` is free, or has a checkpoint and nothing more.
void check_checkpoint_replaceable(const std::string& path);

}  // namespace shardtensor::internal
