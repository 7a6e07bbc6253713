#pragma once

#include <string>

#include "shardtensor/io/arrays.h"
#include "shardtensor/io/formats/zarr_chunks.h"

namespace shardtensor::internal {

/// zarr-python has no bfloat16, so that is stored as float32, with this attribute.
inline constexpr const char* kNarrowedAttribute = "shardtensor_dtype";

struct ZarrMetadata {
  std::string key_of(const Shape& chunk_index) const;

  StoredEntry entry;
  // The remaining members are set only for an array.
  ChunkCoding coding = {};
  bool has_key_prefix = false;
  char separator = '.';
  /// This is true if the text is exactly what `format_zarr3` writes. Such an array has every chunk.
  bool is_ours = false;
};

/// Parses the text of a zarr.json. An array of texts appears as int64, and has `coding.texts`.
ZarrMetadata parse_zarr3(const std::string& text);
/// Parses the texts of a .zarray, which a group lacks, and of a .zattrs.
ZarrMetadata parse_zarr2(const std::optional<std::string>& array, const std::string& attributes);

enum class ZarrRole : uint8_t { kGroup, kConsolidatedGroup, kNotGroup };

/// Returns what a zarr.json describes, even if it uses extensions that are not supported. Errors
/// call the text `name`.
ZarrRole zarr3_role(const std::string& text, const std::string& name);

/// Returns the zarr.json of a group, or of an array whose chunks `packed_chunk` encodes.
std::string format_zarr3(const StoredEntry& entry, int zstd_level = 0);
/// Returns the zarr.json of an array of texts, whose chunks `encode_variable_texts` and then
/// `packed_chunk` encode.
std::string format_zarr3_texts(const StoredEntry& entry, int zstd_level);
/// Returns the key of a chunk in an array that `format_zarr3` describes.
std::string written_chunk_key(const Shape& chunk_index);

}  // namespace shardtensor::internal
