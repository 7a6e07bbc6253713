#pragma once

// These functions tell a file's format from its content.

#include <string>
#include <vector>

#include "shardtensor/io/bytes.h"

namespace shardtensor::internal {

enum class FileFormat : uint8_t { kNpy, kZip, kHdf5, kClassicNetcdf, kSafetensors, kJson };

/// Returns the format of a file that this library reads. For any other file it throws an error that
/// names the format, if that is a known one, and says how to convert it.
FileFormat recognize_format(const ByteSource& file);

/// Throws such an error for a zip archive that holds neither Zarr nor .npy files, but `names`.
[[noreturn]] void fail_foreign_archive(const std::vector<std::string>& names);

}  // namespace shardtensor::internal
