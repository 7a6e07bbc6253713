#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace shardtensor::internal {

/// These are the compressors of Zarr's chunks.
enum class ByteCodec : uint8_t { kZlib, kZstd, kBlosc, kLz4, kBz2 };

/// Decompresses into `output`, and returns the part of it that has been filled. It throws if the
/// result does not fit.
std::span<std::byte> decompress(ByteCodec codec, std::span<const std::byte> packed,
                                std::span<std::byte> output);

/// Compresses a chunk with zstd, unless the level is 0, and appends a CRC-32C.
std::vector<std::byte> packed_chunk(std::span<const std::byte> bytes, int zstd_level);

uint32_t crc32c(std::span<const std::byte> bytes);
/// Returns HDF5's form of the checksum, which Zarr uses too.
uint32_t fletcher32(std::span<const std::byte> bytes);

/// The shuffle filter stores the first bytes of all elements, then their second bytes, and so on.
/// This puts elements of `item` bytes together again in `to`, and returns the bytes filled.
size_t undo_shuffle(std::span<const std::byte> from, std::span<std::byte> to, size_t item);

}  // namespace shardtensor::internal
