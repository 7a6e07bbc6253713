#pragma once

#include <memory>
#include <vector>

#include "shardtensor/base/scalar.h"
#include "shardtensor/io/bytes.h"
#include "shardtensor/io/formats/texts.h"
#include "shardtensor/io/formats/zarr_codecs.h"

namespace shardtensor::internal {

/// A chunk that is decoded in one piece may have at most this many bytes.
inline constexpr int64_t kMaxChunkBytes = INT32_MAX;

/// Says how one Zarr chunk becomes bytes. It is transposed, then laid out densely or as a Zarr
/// shard of smaller chunks, and then passed through the `codecs`.
struct ChunkCoding {
  /// Reads `box` of the chunk in `stored` into `to`, which has the dtype of `fill`.
  void read(const ByteSource& stored, const Box& box, const Region& to) const;
  /// Estimates the most memory that `read` takes.
  int64_t working_bytes() const;
  /// Returns the most bytes that the elements take, before or after any filter.
  int64_t widest_bytes() const;

  Scalar fill;
  std::vector<int> order;
  /// This is the chunk's shape after the transposition.
  Shape shape;
  bool is_byte_swapped = false;
  std::vector<ZarrCodec> codecs = {};
  /// This is set for an array of texts. Reading adds them to it, and gives their indices as int64.
  std::shared_ptr<TextTable> texts = {};

  // The remaining members are set only for a Zarr shard.
  std::unique_ptr<ChunkCoding> inner = {};
  /// This is the shape of the inner chunks, before their own transposition.
  Shape inner_shape = {};
  std::unique_ptr<ChunkCoding> index = {};
  bool is_index_first = false;
};

}  // namespace shardtensor::internal
