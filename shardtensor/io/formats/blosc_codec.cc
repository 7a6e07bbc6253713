#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_BLOSC

#include <blosc.h>

#include "shardtensor/io/formats/codecs.h"

namespace shardtensor::internal {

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

}  // namespace shardtensor::internal

#endif
