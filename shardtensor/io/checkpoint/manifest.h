#pragma once

#include <map>
#include <string>
#include <vector>

#include "shardtensor/base/dtype.h"
#include "shardtensor/base/shape.h"
#include "shardtensor/io/bytes.h"

namespace shardtensor::internal {

struct ManifestEntry {
  Shape shape;
  DType dtype;
  /// The pieces' lengths, by dimension.
  std::vector<std::vector<int64_t>> cuts;
  /// Of its zarr.json.
  uint32_t checksum;
  /// The sum of `digest_of_chunk` over its chunks.
  uint64_t digest = 0;
};

/// What a checkpoint holds, by name.
using Manifest = std::map<std::string, ManifestEntry>;

/// To and from the checkpoint's own zarr.json.
std::string format_manifest(const Manifest& manifest);
Manifest parse_manifest(const std::string& text);
bool is_manifest(const std::string& text);

/// The name of a tensor's array, which is safe as that of a folder.
std::string array_key(const std::string& name);

uint32_t checksum_of(const std::string& text);

/// Ties a chunk's content, by the CRC that ends its file, to its number in row-major order.
uint64_t digest_of_chunk(const Bytes& file, int64_t number);

}  // namespace shardtensor::internal
