#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_ZARR

#include "shardtensor/io/checkpoint/manifest.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/json.h"
#include "shardtensor/io/formats/zarr_metadata.h"

namespace shardtensor::internal {
namespace {

// A checkpoint gets the later version only if it needs that, so that earlier releases open the
// rest.
constexpr int kVersionWithoutPacking = 1;
constexpr int kVersionWithPacking = 2;

std::string name_from_key(const std::string& key) {
  std::string name;
  for (size_t at = 0; at < key.size(); at += key[at] == '%' ? 3 : 1)
    name +=
        key[at] == '%' ? static_cast<char>(std::stoi(key.substr(at + 1, 2), nullptr, 16)) : key[at];
  return name;
}

int version_for(const Manifest& manifest) {
  return has_packed_tensors(manifest) ? kVersionWithPacking : kVersionWithoutPacking;
}

}  // namespace

std::string format_manifest(const Manifest& manifest) {
  Json arrays = Json::object();
  for (const auto& [name, entry] : manifest) {
    arrays[array_key(name)] = {{"shape", std::vector(entry.shape.begin(), entry.shape.end())},
                               {"dtype", to_string(entry.dtype)},
                               {"cuts", entry.cuts},
                               {"crc32c", entry.checksum},
                               {"digest", entry.digest}};
    if (entry.offset) arrays[array_key(name)]["offset"] = *entry.offset;
  }
  const Json content = {{"version", version_for(manifest)},
                        {"arrays", arrays},
                        {"crc32c", checksum_of(text_of(arrays))}};
  return format_zarr3({.name = "", .attributes = text_of({{kManifestAttribute, content}})});
}

Manifest parse_manifest(const std::string& text) {
  Json attributes = Json::parse(parse_zarr3(text).entry.attributes);
  Json& content = attributes[kManifestAttribute];
  if (!content.is_object()) fail_io("is Zarr, but not a checkpoint; read its arrays with load");
  if (content["version"] != kVersionWithoutPacking && content["version"] != kVersionWithPacking)
    fail_io("has the format version %s, and this release reads up to version %d; use a later one",
            in_quotes(text_of(content["version"])), kVersionWithPacking);
  if (content["crc32c"] != checksum_of(text_of(content["arrays"])))
    fail_io("has a list of tensors that fails its checksum; restore it");
  Manifest manifest;
  for (const auto& [key, entry] : content["arrays"].items()) {
    manifest[name_from_key(key)] = {entry.at("shape").get<std::vector<int64_t>>(),
                                    parse_dtype(entry.at("dtype").get<std::string>()),
                                    entry.at("cuts").get<std::vector<std::vector<int64_t>>>(),
                                    entry.at("crc32c").get<uint32_t>(),
                                    entry.at("digest").get<uint64_t>()};
    if (entry.contains("offset"))
      manifest[name_from_key(key)].offset = entry.at("offset").get<int64_t>();
  }
  if (content["version"] != version_for(manifest))
    fail_io("has a format version that does not fit its list of tensors; restore it");
  return manifest;
}

}  // namespace shardtensor::internal

#endif
