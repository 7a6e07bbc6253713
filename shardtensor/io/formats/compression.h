#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace shardtensor::internal {

/// Zarr's codecs from bytes to bytes.
enum class ByteCodec : uint8_t { kZlib, kZstd, kBlosc, kCrc32c };

/// Returns the start of `room` that it has filled. Throws if the result would be longer.
std::span<std::byte> decompress(ByteCodec codec, std::span<const std::byte> packed,
                                std::span<std::byte> room);

/// `stored` without the checksum at its end. Throws unless that is right.
std::span<std::byte> without_checksum(std::span<std::byte> stored);

/// Through zstd, unless the level is 0, and then with a checksum.
std::vector<std::byte> packed_chunk(std::span<const std::byte> bytes, int zstd_level);

uint32_t crc32c(std::span<const std::byte> bytes);

}  // namespace shardtensor::internal
