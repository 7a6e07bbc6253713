#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_ZARR

#include "shardtensor/io/formats/zarr_consolidated.h"

#include "shardtensor/io/formats/json.h"

namespace shardtensor::internal {
namespace {

ConsolidatedMetadata consolidated_copies_in(const Json& holder, const char* key_ending) {
  const Json& copies = json_member(holder, "metadata");
  if (!copies.is_null() && !copies.is_object())
    fail_field("consolidated metadata", copies, "an object");
  ConsolidatedMetadata texts;
  for (const auto& [key, value] : copies.items()) texts[key + key_ending] = text_of(value);
  return texts;
}

}  // namespace

ConsolidatedMetadata parse_consolidated2(const std::string& text) {
  return consolidated_copies_in(parse_object(text, ".zmetadata"), "");
}

ConsolidatedMetadata parse_consolidated3(const std::string& text) {
  const Json root = parse_object(text, "zarr.json");
  return consolidated_copies_in(json_member(root, "consolidated_metadata"), "/zarr.json");
}

}  // namespace shardtensor::internal

#endif
