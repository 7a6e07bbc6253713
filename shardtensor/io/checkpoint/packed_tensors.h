#pragma once

// A checkpoint with many small tensors *packs* them into one safetensors file, since creating,
// syncing and later deleting a Zarr array costs far more than its few bytes do.

#include <memory>
#include <string>

#include "shardtensor/io/checkpoint/manifest.h"
#include "shardtensor/io/store.h"

namespace shardtensor::internal {

/// A tensor is small if it has at most this many bytes. A rank reads it whole, for its checksum.
inline constexpr int64_t kMaxPackedBytes = 1 << 20;
/// Up to this many small tensors stay Zarr arrays.
inline constexpr size_t kMaxUnpackedTensors = 256;

/// Removes the packed file's own entry from `manifest`, and throws unless the file in `folder` has
/// the listed size and header. It does nothing if no tensor is packed.
void check_packed_file(const Folder& folder, Manifest& manifest);

/// Opens the packed file of the checkpoint in `folder`, or throws.
std::shared_ptr<const ByteSource> open_packed_file(const Folder& folder);

/// Opens a packed tensor. Reading any part of it compares its checksum.
std::unique_ptr<StoreNode> open_packed_tensor(std::shared_ptr<const ByteSource> file,
                                              const ManifestEntry& entry);

/// Returns `group`, which is the Zarr node at `key`. If that is a checkpoint with packed
/// tensors, the result has those as members too.
std::unique_ptr<StoreNode> with_packed_tensors(const FileTree& files, const std::string& key,
                                               std::unique_ptr<StoreNode> group);

}  // namespace shardtensor::internal
