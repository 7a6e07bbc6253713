#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_ZARR

#include <zstd.h>
#include <zstd_errors.h>

#include <array>
#include <bit>
#include <memory>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/codecs.h"
#include "shardtensor/io/formats/compression.h"

namespace shardtensor::internal {

size_t decompress_zstd(std::span<const std::byte> packed, std::span<std::byte> output) {
  thread_local const std::unique_ptr<ZSTD_DCtx, size_t (*)(ZSTD_DCtx*)> context(ZSTD_createDCtx(),
                                                                                ZSTD_freeDCtx);
  const size_t size = ZSTD_decompressDCtx(context.get(), output.data(), output.size(),
                                          packed.data(), packed.size());
  if (ZSTD_getErrorCode(size) == ZSTD_error_dstSize_tooSmall) fail_expansion(output.size());
  if (ZSTD_isError(size) != 0) fail_codec("zstd", ZSTD_getErrorName(size));
  return size;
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

#endif
