#pragma once

#include <memory>
#include <vector>

#include "shardtensor/base/scalar.h"
#include "shardtensor/io/bytes.h"
#include "shardtensor/io/formats/compression.h"

namespace shardtensor::internal {

/// Of a chunk that is decoded at once.
inline constexpr int64_t kLargestChunk = INT32_MAX;

/// How one Zarr chunk becomes bytes: transposed, then dense or as a shard of smaller chunks, and
/// then through the `byte_codecs`.
struct ChunkCoding {
  /// `to` has the dtype of `fill`.
  void read(const Bytes& stored, const Box& box, const Region& to) const;
  /// About the most memory that `read` takes.
  int64_t working_bytes() const;

  Scalar fill;
  std::vector<int> order;
  /// Once transposed.
  Shape shape;
  bool is_byte_swapped = false;
  std::vector<ByteCodec> byte_codecs = {};

  // For a shard.
  std::unique_ptr<ChunkCoding> inner = {};
  /// Before their own transposition.
  Shape inner_shape = {};
  std::unique_ptr<ChunkCoding> index = {};
  bool is_index_first = false;
};

}  // namespace shardtensor::internal
