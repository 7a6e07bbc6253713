#include "shardtensor/io/formats/compression.h"

#include <array>
#include <bit>
#include <cstring>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/codecs.h"

namespace shardtensor::internal {
namespace {

static_assert(std::endian::native == std::endian::little,
              "checksums and indices are copied as they lie");

#ifdef __x86_64__
[[gnu::target("sse4.2")]] uint32_t crc_of_words(uint64_t crc, const std::byte* data, size_t words) {
  for (uint64_t word = 0; words > 0; --words, data += sizeof word) {
    std::memcpy(&word, data, sizeof word);
    crc = __builtin_ia32_crc32di(crc, word);
  }
  return static_cast<uint32_t>(crc);
}
#endif

}  // namespace

void fail_codec(const char* codec, const char* reason) {
  fail_io("is damaged (%s: %s); write or copy it again", codec, reason);
}

void fail_expansion(size_t capacity) {
  fail_io("expands beyond the %d bytes that it can hold; write it again", capacity);
}

bool is_expansion(const Error& error) {
  return std::string_view(error.what()).starts_with("expands beyond");
}

uint32_t crc32c(std::span<const std::byte> bytes) {
  static constexpr std::array<uint32_t, 256> kTable = [] {
    std::array<uint32_t, 256> table = {};
    for (uint32_t byte = 0; byte < table.size(); ++byte) {
      table[byte] = byte;
      for (int bit = 0; bit < 8; ++bit)
        table[byte] = table[byte] >> 1 ^ (table[byte] & 1) * 0x82f63b78;
    }
    return table;
  }();
  uint32_t crc = ~0U;
#ifdef __x86_64__
  if (__builtin_cpu_supports("sse4.2")) {
    crc = crc_of_words(crc, bytes.data(), bytes.size() / 8);
    bytes = bytes.last(bytes.size() % 8);
  }
#endif
  for (const std::byte byte : bytes)
    crc = crc >> 8 ^ kTable[(crc ^ static_cast<uint32_t>(byte)) & 0xff];
  return ~crc;
}

std::span<std::byte> decompress(ByteCodec codec, std::span<const std::byte> packed,
                                std::span<std::byte> output) {
  return output.first((codec == ByteCodec::kZlib    ? decompress_zlib
                       : codec == ByteCodec::kZstd  ? decompress_zstd
                       : codec == ByteCodec::kBlosc ? decompress_blosc
                       : codec == ByteCodec::kLz4   ? decompress_lz4
                                                    : decompress_bz2)(packed, output));
}

}  // namespace shardtensor::internal
