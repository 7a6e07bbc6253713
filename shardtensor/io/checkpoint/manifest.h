#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "shardtensor/base/dtype.h"
#include "shardtensor/base/shape.h"
#include "shardtensor/io/bytes.h"

namespace shardtensor::internal {

/// This attribute of a checkpoint's Zarr group holds the manifest.
inline constexpr const char* kManifestAttribute = "shardtensor_checkpoint";

/// This file of a checkpoint holds its packed tensors, if it has any. The manifest then lists the
/// file too, as an array of bytes whose checksum is that of its header.
inline constexpr const char* kPackedFile = "small_tensors.safetensors";

/// So many shards in a row have one length.
struct RunOfShards {
  int64_t length;
  int64_t count;
};
/// These are the saved shards along each dimension. With an entry for each shard, a checkpoint of
/// many tensors on many ranks would outgrow its manifest.
using CutsInRuns = std::vector<std::vector<RunOfShards>>;

CutsInRuns runs_of(const std::vector<std::vector<int64_t>>& lengths);
std::vector<std::vector<int64_t>> lengths_of(const CutsInRuns& cuts);

struct ManifestEntry {
  Shape shape;
  DType dtype;
  CutsInRuns cuts;
  /// This is the CRC-32C of the array's zarr.json, or 0 for a packed tensor.
  uint32_t checksum;
  /// This is the sum of `digest_of_chunk` over the array's chunks, or the CRC-32C of a packed
  /// tensor's bytes.
  uint64_t digest = 0;
  /// Only a packed tensor has an offset, which is where it starts in `kPackedFile`.
  std::optional<int64_t> offset = {};
};

/// A manifest lists the arrays of a checkpoint by name.
using Manifest = std::map<std::string, ManifestEntry>;

/// These convert a manifest to and from the text of the checkpoint's own zarr.json.
std::string format_manifest(const Manifest& manifest);
Manifest parse_manifest(const std::string& text);
bool is_manifest(const std::string& text);

bool has_packed_tensors(const Manifest& manifest);

/// Returns the key of a tensor's array, which is its name escaped so that it is safe as a folder's.
std::string array_key(const std::string& name);

uint32_t checksum_of(const std::string& text);

/// Returns a number that ties a chunk's content to its position, from the CRC that ends its file
/// and the chunk's `number` in row-major order.
uint64_t digest_of_chunk(const ByteSource& file, int64_t number);

}  // namespace shardtensor::internal
