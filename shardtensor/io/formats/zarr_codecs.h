#pragma once

// Zarr's compressors, checksums and filters all turn a chunk's bytes into other bytes. Their
// definitions are those of the Python package numcodecs.

#include <span>

#include "shardtensor/base/dtype.h"
#include "shardtensor/io/formats/compression.h"

namespace shardtensor::internal {

/// The type of the numbers on one side of a filter.
struct FilterType {
  DType dtype = DType::kUInt8;
  bool is_byte_swapped = false;
};

struct ZarrCodec {
  enum class Kind : uint8_t {
    kCompressor,
    kCrc32c,
    kCrc32,
    kAdler32,
    kFletcher32,
    kShuffle,
    // The remaining kinds are filters of elements.
    kPackBits,
    kCast,
    kDelta,
    kScaleOffset
  };

  bool is_checksum() const { return kind >= Kind::kCrc32c && kind <= Kind::kFletcher32; }
  bool is_filter() const { return kind >= Kind::kPackBits; }

  /// Returns how many bytes encode `decoded_bytes`, or for a compressor how many do at most.
  int64_t encoded_bytes(int64_t decoded_bytes) const;
  /// Compares a checksum, and returns `stored` without it. It may move the bytes within `stored`.
  std::span<std::byte> checked_content(std::span<std::byte> stored) const;
  /// Decodes with any other codec, and returns the part of `output` that has been filled. It may
  /// change `stored`, and throws if the result does not fit.
  std::span<std::byte> decode(std::span<std::byte> stored, std::span<std::byte> output) const;

  Kind kind;
  // Each of the remaining members applies only to some kinds.
  ByteCodec compressor = {};
  bool is_checksum_first = false;
  int64_t shuffled_item_bytes = 1;
  FilterType decoded = {};
  FilterType encoded = {};
  double scale = 1;
  double offset = 0;
};

}  // namespace shardtensor::internal
