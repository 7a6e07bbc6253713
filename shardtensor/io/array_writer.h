#pragma once

#include "shardtensor/io/arrays.h"
#include "shardtensor/io/folder.h"
#include "shardtensor/io/formats/chunk_grid.h"

namespace shardtensor::internal {

enum class Format : uint8_t { kNpy, kZarr };

/// From its name.
Format format_for(const std::string& path);

/// A chunk's elements, compact and on the CPU, and cut off at the array's ends.
struct Chunk {
  Shape place;
  Tensor values;
};

/// A new array under a key. One rank writes its `metadata` first, and then any may write chunks.
class ArrayWriter {
 public:
  /// Throws if the options do not suit `entry`, whose own chunks do not count.
  ArrayWriter(Format format, std::string key, StoredEntry entry, const WriteOptions& options);

  const ChunkGrid& grid() const { return grid_; }
  const std::string& metadata() const { return metadata_; }

  void create(const Folder& folder) const;
  /// They are on the disk once it returns. For Zarr, the result is their sum of `digest_of_chunk`.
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
