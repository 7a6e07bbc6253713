#pragma once

#include <map>
#include <string>

namespace shardtensor::internal {

/// Maps the keys of a store's metadata files, such as "u/.zarray", to their texts.
using ConsolidatedMetadata = std::map<std::string, std::string>;

/// Returns the copies of metadata in a .zmetadata of Zarr v2, or in a group's zarr.json.
ConsolidatedMetadata parse_consolidated2(const std::string& text);
ConsolidatedMetadata parse_consolidated3(const std::string& text);

}  // namespace shardtensor::internal
