#include "shardtensor/io/formats/compression.h"

#define ZLIB_CONST
#include <blosc.h>
#include <zlib.h>
#include <zstd.h>
#include <zstd_errors.h>

#include <array>
#include <bit>
#include <cstring>
#include <memory>

#include "shardtensor/io/errors.h"

namespace shardtensor::internal {
namespace {

static_assert(std::endian::native == std::endian::little,
              "checksums and indices are copied as they lie");

[[noreturn]] void fail_codec(const char* codec, const char* reason) {
  fail_io("is damaged (%s: %s); write or copy it again", codec, reason);
}

[[noreturn]] void fail_expansion(size_t capacity) {
  fail_io("expands beyond the %d bytes that it can hold; write it again", capacity);
}

size_t decompress_zlib(std::span<const std::byte> packed, std::span<std::byte> output) {
  constexpr int kZlibOrGzip = 32 + MAX_WBITS;
  z_stream stream = {};
  if (inflateInit2(&stream, kZlibOrGzip) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, int (*)(z_streamp)> end(&stream, inflateEnd);
  stream.next_in = reinterpret_cast<const Bytef*>(packed.data());
  stream.avail_in = static_cast<uInt>(packed.size());
  stream.next_out = reinterpret_cast<Bytef*>(output.data());
  stream.avail_out = static_cast<uInt>(output.size());
  // A gzip file may have several members.
  do {
    const int status = inflate(&stream, Z_FINISH);
    if (status == Z_BUF_ERROR && stream.avail_out == 0 && stream.avail_in > 0)
      fail_expansion(output.size());
    if (status != Z_STREAM_END)
      fail_codec("zlib", stream.msg != nullptr ? stream.msg : "it ends too soon");
  } while (stream.avail_in > 0 && inflateReset(&stream) == Z_OK);
  return output.size() - stream.avail_out;
}

size_t decompress_zstd(std::span<const std::byte> packed, std::span<std::byte> output) {
  thread_local const std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> context(ZSTD_createDCtx(),
                                                                                ZSTD_freeDCtx);
  const size_t size = ZSTD_decompressDCtx(context.get(), output.data(), output.size(),
                                          packed.data(), packed.size());
  if (ZSTD_getErrorCode(size) == ZSTD_error_dstSize_tooSmall) fail_expansion(output.size());
  if (ZSTD_isError(size) != 0) fail_codec("zstd", ZSTD_getErrorName(size));
  return size;
}

size_t decompress_blosc(std::span<const std::byte> packed, std::span<std::byte> output) {
  size_t size = 0;
  size_t length = 0;
  size_t block = 0;
  // Some writers leave bytes after the end.
  if (packed.size() >= BLOSC_MIN_HEADER_LENGTH)
    blosc_cbuffer_sizes(packed.data(), &size, &length, &block);
  if (length > packed.size() || blosc_cbuffer_validate(packed.data(), length, &size) != 0)
    fail_codec("Blosc", "its header does not fit its length");
  if (size > output.size()) fail_expansion(output.size());
  if (blosc_decompress_ctx(packed.data(), output.data(), size, 1) != static_cast<int>(size))
    fail_codec("Blosc", "a block cannot be unpacked");
  return size;
}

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
  return output.first((codec == ByteCodec::kZlib   ? decompress_zlib
                       : codec == ByteCodec::kZstd ? decompress_zstd
                                                   : decompress_blosc)(packed, output));
}

std::span<std::byte> without_checksum(std::span<std::byte> stored) {
  uint32_t expected = 0;
  if (stored.size() < sizeof expected) fail_codec("crc32c", "it is too short");
  const std::span<std::byte> content = stored.first(stored.size() - sizeof expected);
  std::memcpy(&expected, content.data() + content.size(), sizeof expected);
  if (crc32c(content) != expected) fail_codec("crc32c", "the checksum differs");
  return content;
}

std::vector<std::byte> packed_chunk(std::span<const std::byte> bytes, int zstd_level) {
  std::vector<std::byte> packed;
  packed.reserve(ZSTD_compressBound(bytes.size()) + sizeof(uint32_t));
  if (zstd_level == 0) {
    packed.assign(bytes.begin(), bytes.end());
  } else {
    packed.resize(ZSTD_compressBound(bytes.size()));
    const size_t size =
        ZSTD_compress(packed.data(), packed.size(), bytes.data(), bytes.size(), zstd_level);
    if (ZSTD_isError(size) != 0) fail_io("cannot be compressed: %s", ZSTD_getErrorName(size));
    packed.resize(size);
  }
  const auto checksum = std::bit_cast<std::array<std::byte, 4>>(crc32c(packed));
  packed.insert(packed.end(), checksum.begin(), checksum.end());
  return packed;
}

}  // namespace shardtensor::internal
