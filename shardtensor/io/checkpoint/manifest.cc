#include "shardtensor/io/checkpoint/manifest.h"

#include <absl/strings/ascii.h>
#include <absl/strings/str_format.h>

#include <algorithm>

#include "shardtensor/io/formats/compression.h"

namespace shardtensor::internal {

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

CutsInRuns runs_of(const std::vector<std::vector<int64_t>>& lengths) {
  CutsInRuns cuts(lengths.size());
  for (size_t dim = 0; dim < cuts.size(); ++dim) {
    for (const int64_t length : lengths[dim]) {
      if (cuts[dim].empty() || cuts[dim].back().length != length) cuts[dim].push_back({length, 0});
      ++cuts[dim].back().count;
    }
  }
  return cuts;
}

std::vector<std::vector<int64_t>> lengths_of(const CutsInRuns& cuts) {
  std::vector<std::vector<int64_t>> lengths(cuts.size());
  for (size_t dim = 0; dim < cuts.size(); ++dim) {
    for (const RunOfShards& run : cuts[dim])
      lengths[dim].insert(lengths[dim].end(), run.count, run.length);
  }
  return lengths;
}

bool has_packed_tensors(const Manifest& manifest) {
  return std::ranges::any_of(manifest,
                             [](const auto& entry) { return entry.second.offset.has_value(); });
}

bool is_manifest(const std::string& text) {
  return text.find('"' + std::string(kManifestAttribute) + '"') != std::string::npos;
}

}  // namespace shardtensor::internal
