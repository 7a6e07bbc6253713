#pragma once

// Each compression library has a source file of its own, since a build may leave it out.

#include <cstddef>
#include <span>

#include "shardtensor/base/error.h"

namespace shardtensor::internal {

// Each of these decompresses into `output`, and returns the number of bytes that it has filled.
size_t decompress_zlib(std::span<const std::byte> packed, std::span<std::byte> output);
size_t decompress_zstd(std::span<const std::byte> packed, std::span<std::byte> output);
size_t decompress_blosc(std::span<const std::byte> packed, std::span<std::byte> output);
size_t decompress_bz2(std::span<const std::byte> packed, std::span<std::byte> output);
size_t decompress_lzf(std::span<const std::byte> packed, std::span<std::byte> output);
/// The input is an LZ4 block after its decompressed size, as numcodecs writes it.
size_t decompress_lz4(std::span<const std::byte> packed, std::span<std::byte> output);

[[noreturn]] void fail_codec(const char* codec, const char* reason);
[[noreturn]] void fail_expansion(size_t capacity);
/// Returns whether `fail_expansion` has thrown `error`.
bool is_expansion(const Error& error);

}  // namespace shardtensor::internal
