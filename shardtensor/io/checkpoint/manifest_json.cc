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
constexpr int kFirstVersion = 1;
constexpr int kLatestVersion = 2;

std::string name_from_key(const std::string& key) {
  std::string name;
  for (size_t at = 0; at < key.size(); at += key[at] == '%' ? 3 : 1)
    name +=
        key[at] == '%' ? static_cast<char>(std::stoi(key.substr(at + 1, 2), nullptr, 16)) : key[at];
  return name;
}

int version_for(const Manifest& manifest) {
  constexpr int64_t kMaxListedShards = 100000;
  int64_t shards = 0;
  for (const auto& [name, entry] : manifest) {
    for (const std::vector<RunOfShards>& runs : entry.cuts) {
      for (const RunOfShards& run : runs) shards += run.count;
    }
  }
  return has_packed_tensors(manifest) || shards > kMaxListedShards ? kLatestVersion : kFirstVersion;
}

Json json_of_cuts(const CutsInRuns& cuts, int version) {
  if (version == kFirstVersion) return lengths_of(cuts);
  Json dimensions = Json::array();
  for (const std::vector<RunOfShards>& runs : cuts) {
    Json& list = dimensions.emplace_back(Json::array());
    for (const RunOfShards& run : runs) list.push_back(Json::array({run.length, run.count}));
  }
  return dimensions;
}

CutsInRuns cuts_in(const Json& dimensions, int version) {
  constexpr int64_t kMaxShards = 1 << 24;
  if (version == kFirstVersion) return runs_of(dimensions.get<std::vector<std::vector<int64_t>>>());
  CutsInRuns cuts;
  int64_t shards = 0;
  for (const Json& list : dimensions) {
    std::vector<RunOfShards>& runs = cuts.emplace_back();
    for (const Json& run : list) {
      const auto count = run.at(1).get<int64_t>();
      if (count < 1 || count > kMaxShards - shards) fail_field("cuts", run, "a count of shards");
      shards += count;
      runs.push_back({run.at(0).get<int64_t>(), count});
    }
  }
  return cuts;
}

}  // namespace

std::string format_manifest(const Manifest& manifest) {
  const int version = version_for(manifest);
  Json arrays = Json::object();
  for (const auto& [name, entry] : manifest) {
    arrays[array_key(name)] = {{"shape", std::vector(entry.shape.begin(), entry.shape.end())},
                               {"dtype", to_string(entry.dtype)},
                               {"cuts", json_of_cuts(entry.cuts, version)},
                               {"crc32c", entry.checksum},
                               {"digest", entry.digest}};
    if (entry.offset) arrays[array_key(name)]["offset"] = *entry.offset;
  }
  const Json content = {
      {"version", version}, {"arrays", arrays}, {"crc32c", checksum_of(text_of(arrays))}};
  return format_zarr3({.name = "", .attributes = text_of({{kManifestAttribute, content}})});
}

Manifest parse_manifest(const std::string& text) try {
  Json attributes = Json::parse(parse_zarr3(text).entry.attributes);
  Json& content = attributes[kManifestAttribute];
  if (!content.is_object()) fail_io("is Zarr, but not a checkpoint; read its arrays with load");
  if (content["version"] != kFirstVersion && content["version"] != kLatestVersion)
    fail_io("has the format version %s, and this release reads up to version %d; use a later one",
            in_quotes(text_of(content["version"])), kLatestVersion);
  if (content["crc32c"] != checksum_of(text_of(content["arrays"])))
    fail_io("has a list of tensors that fails its checksum; restore it");
  const auto version = content["version"].get<int>();
  Manifest manifest;
  for (const auto& [key, entry] : content["arrays"].items()) {
    manifest[name_from_key(key)] = {
        entry.at("shape").get<std::vector<int64_t>>(),
        parse_dtype(entry.at("dtype").get<std::string>()), cuts_in(entry.at("cuts"), version),
        entry.at("crc32c").get<uint32_t>(), entry.at("digest").get<uint64_t>()};
    if (entry.contains("offset"))
      manifest[name_from_key(key)].offset = entry.at("offset").get<int64_t>();
  }
  // Release 0.1.0 wrote the first version for any number of shards.
  if (version == kFirstVersion ? has_packed_tensors(manifest) : version != version_for(manifest))
    fail_io("has a format version that does not fit its list of tensors; restore it");
  return manifest;
} catch (const Json::exception& error) {
  fail_io("has a list of tensors that is malformed (%s); restore it", error.what());
}

}  // namespace shardtensor::internal

#endif
