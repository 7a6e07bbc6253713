#include "shardtensor/io/checkpoint/manifest.h"

#include <absl/strings/ascii.h>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/json.h"
#include "shardtensor/io/formats/zarr_metadata.h"

namespace shardtensor::internal {
namespace {

constexpr const char* kManifestAttribute = "shardtensor_checkpoint";
constexpr int kManifestVersion = 1;

std::string name_from_key(const std::string& key) {
  std::string name;
  for (size_t at = 0; at < key.size(); at += key[at] == '%' ? 3 : 1)
    name +=
        key[at] == '%' ? static_cast<char>(std::stoi(key.substr(at + 1, 2), nullptr, 16)) : key[at];
  return name;
}

}  // namespace

uint32_t checksum_of(const std::string& text) { return crc32c(std::as_bytes(std::span(text))); }

uint64_t digest_of_chunk(const ByteSource& file, int64_t number) {
  uint32_t crc = 0;
  const int64_t offset = file.size() - int64_t{sizeof crc};
  if (offset >= 0) file.read(offset, std::as_writable_bytes(std::span(&crc, 1)));
  return crc * static_cast<uint64_t>(number + 1);
}

std::string array_key(const std::string& name) {
  const bool is_reserved = name.starts_with('.') || name.starts_with("__") || name == "zarr.json";
  std::string key;
  for (const char letter : name) {
    const bool is_plain =
        absl::ascii_isalnum(letter) || letter == '_' || letter == '-' || letter == '.';
    key += is_plain && !(is_reserved && key.empty())
               ? std::string(1, letter)
               : absl::StrFormat("%%%02X", static_cast<unsigned char>(letter));
  }
  return key;
}

std::string format_manifest(const Manifest& manifest) {
  Json arrays = Json::object();
  for (const auto& [name, entry] : manifest) {
    arrays[array_key(name)] = {{"shape", std::vector(entry.shape.begin(), entry.shape.end())},
                               {"dtype", to_string(entry.dtype)},
                               {"cuts", entry.cuts},
                               {"crc32c", entry.checksum},
                               {"digest", entry.digest}};
  }
  const Json content = {
      {"version", kManifestVersion}, {"arrays", arrays}, {"crc32c", checksum_of(text_of(arrays))}};
  return format_zarr3({.name = "", .attributes = text_of({{kManifestAttribute, content}})});
}

bool is_manifest(const std::string& text) {
  return text.find('"' + std::string(kManifestAttribute) + '"') != std::string::npos;
}

Manifest parse_manifest(const std::string& text) {
  Json attributes = Json::parse(parse_zarr3(text).entry.attributes);
  Json& content = attributes[kManifestAttribute];
  if (!content.is_object()) fail_io("is Zarr, but not a checkpoint; read its arrays with load");
  if (content["version"] != kManifestVersion)
    fail_io("has the format version %s, and this release reads version %d; use a later one",
            in_quotes(text_of(content["version"])), kManifestVersion);
  if (content["crc32c"] != checksum_of(text_of(content["arrays"])))
    fail_io("has a list of tensors that fails its checksum; restore it");
  Manifest manifest;
  for (const auto& [key, entry] : content["arrays"].items()) {
    manifest[name_from_key(key)] = {entry.at("shape").get<std::vector<int64_t>>(),
                                    parse_dtype(entry.at("dtype").get<std::string>()),
                                    entry.at("cuts").get<std::vector<std::vector<int64_t>>>(),
                                    entry.at("crc32c").get<uint32_t>(),
                                    entry.at("digest").get<uint64_t>()};
  }
  return manifest;
}

}  // namespace shardtensor::internal
