#include "shardtensor/io/formats/compression.h"

#include <algorithm>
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

// Interleaves the planes of bytes for as many of `count` elements as fill whole blocks, and returns
// their number. The fixed sizes let the compiler use vector instructions.
template <size_t kItem>
size_t interleave_byte_planes(const std::byte* from, std::byte* to, size_t count) {
  constexpr size_t kBlock = 16;
  size_t first = 0;
  for (; first + kBlock <= count; first += kBlock) {
    std::array<std::byte, kBlock * kItem> block;
    for (size_t index = 0; index < kBlock; ++index) {
#pragma GCC unroll 8
      for (size_t plane = 0; plane < kItem; ++plane)
        block[index * kItem + plane] = from[plane * count + first + index];
    }
    std::memcpy(to + first * kItem, block.data(), block.size());
  }
  return first;
}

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

// HDF5 sums big-endian pairs of bytes in ones' complement, where only a sum of zeros is 0.
uint32_t fletcher32(std::span<const std::byte> bytes) {
  // The sums cannot overflow within one block.
  constexpr size_t kBlockBytes = 1 << 20;
  const auto reduced = [](uint64_t sum) { return sum == 0 ? 0 : (sum - 1) % 0xffff + 1; };
  uint64_t low = 0;
  uint64_t high = 0;
  while (!bytes.empty()) {
    const std::span<const std::byte> block = bytes.first(std::min(bytes.size(), kBlockBytes));
    for (size_t index = 0; index + 1 < block.size(); index += 2) {
      low += static_cast<uint64_t>(block[index]) << 8 | static_cast<uint64_t>(block[index + 1]);
      high += low;
    }
    if (block.size() % 2 != 0) {
      low += static_cast<uint64_t>(block.back()) << 8;
      high += low;
    }
    low = reduced(low);
    high = reduced(high);
    bytes = bytes.subspan(block.size());
  }
  return static_cast<uint32_t>(high << 16 | low);
}

size_t undo_shuffle(std::span<const std::byte> from, std::span<std::byte> to, size_t item) {
  if (item == 0) fail_codec("shuffle", "its elements have no size");
  if (from.size() > to.size()) fail_expansion(to.size());
  const size_t count = from.size() / item;
  size_t done = 0;
  if (item == 2) done = interleave_byte_planes<2>(from.data(), to.data(), count);
  if (item == 4) done = interleave_byte_planes<4>(from.data(), to.data(), count);
  if (item == 8) done = interleave_byte_planes<8>(from.data(), to.data(), count);
  for (; done < count; ++done) {
    for (size_t plane = 0; plane < item; ++plane)
      to[done * item + plane] = from[plane * count + done];
  }
  // The bytes after the last whole element were not moved.
  std::ranges::copy(from.subspan(count * item), to.subspan(count * item).begin());
  return from.size();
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
