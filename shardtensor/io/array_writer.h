#pragma once

#include "shardtensor/io/arrays.h"
#include "shardtensor/io/folder.h"
#include "shardtensor/io/formats/chunks.h"

namespace shardtensor::internal {

enum class Format : uint8_t { kNpy, kZarr };

/// Chooses the format of a new array from its path, or throws if the path implies none that this
/// build can write.
Format format_for(const std::string& path);

/// A chunk's elements are contiguous and on the CPU. A chunk at the array's edge is cut off there.
struct Chunk {
  Shape chunk_index;
  Tensor values;
};

/// Writes a new array under a key of a folder. One rank calls `create` first, and then any rank may
/// write chunks.
class ArrayWriter {
 public:
  /// Throws if the options do not suit `entry`. Unless they give chunks, those follow the ones that
  /// `entry` has in the file that it is copied from.
  ArrayWriter(Format format, std::string key, StoredEntry entry, const WriteOptions& options);

  const ChunkGrid& grid() const { return grid_; }
  const std::string& metadata() const { return metadata_; }

  /// Writes the array's metadata.
  void create(const Folder& folder) const;
  /// Writes the chunks, and returns once they are on the disk. For Zarr, the result is the sum of
  /// `digest_of_chunk` over them.
  uint64_t write(const Folder& folder, const std::vector<Chunk>& chunks) const;

 private:
  Format format_;
  std::string key_;
  DType stored_dtype_;
  int zstd_level_;
  ChunkGrid grid_;
  std::string metadata_;
};

}  // namespace shardtensor::internal
