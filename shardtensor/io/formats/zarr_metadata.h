#pragma once

#include <string>

#include "shardtensor/io/arrays.h"
#include "shardtensor/io/formats/zarr_chunks.h"

namespace shardtensor::internal {

/// zarr-python has no bfloat16, so that is stored as float32, with this attribute.
inline constexpr const char* kNarrowedAttribute = "shardtensor_dtype";

struct ZarrMetadata {
  std::string key_of(const Shape& place) const;

  StoredEntry entry;
  // For an array.
  ChunkCoding coding = {};
  bool has_key_prefix = false;
  char separator = '.';
  /// Whether the text is exactly that of `format_zarr3`, whose arrays have every chunk.
  bool is_ours = false;
};

/// From zarr.json.
ZarrMetadata parse_zarr3(const std::string& text);
/// From .zarray, or for a group nothing, and .zattrs.
ZarrMetadata parse_zarr2(const std::optional<std::string>& array, const std::string& attributes);

/// The zarr.json of a group, or of an array whose chunks are from `packed_chunk`.
std::string format_zarr3(const StoredEntry& entry, int zstd_level = 0);
/// The key of a chunk of such an array.
std::string written_chunk_key(const Shape& place);

}  // namespace shardtensor::internal
