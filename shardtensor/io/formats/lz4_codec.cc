#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_LZ4

#include <lz4.h>

#include <cstdint>
#include <cstring>

#include "shardtensor/io/formats/codecs.h"

namespace shardtensor::internal {

size_t decompress_lz4(std::span<const std::byte> packed, std::span<std::byte> output) {
  int32_t size = -1;
  if (packed.size() >= sizeof size) std::memcpy(&size, packed.data(), sizeof size);
  if (size < 0 || packed.size() > INT32_MAX) fail_codec("LZ4", "its header is wrong");
  if (static_cast<size_t>(size) > output.size()) fail_expansion(output.size());
  packed = packed.subspan(sizeof size);
  if (LZ4_decompress_safe(reinterpret_cast<const char*>(packed.data()),
                          reinterpret_cast<char*>(output.data()), static_cast<int>(packed.size()),
                          size) != size)
    fail_codec("LZ4", "its block cannot be unpacked");
  return size;
}

}  // namespace shardtensor::internal

#endif
