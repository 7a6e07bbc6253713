#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_LZF

#include <lzf.h>

#include <algorithm>
#include <cerrno>
#include <climits>

#include "shardtensor/io/formats/codecs.h"

namespace shardtensor::internal {

size_t decompress_lzf(std::span<const std::byte> packed, std::span<std::byte> output) {
  // liblzf reads the first byte before it looks at the length.
  if (packed.empty() || packed.size() > UINT_MAX) fail_codec("LZF", "its length is impossible");
  const size_t size =
      lzf_decompress(packed.data(), static_cast<unsigned>(packed.size()), output.data(),
                     static_cast<unsigned>(std::min<size_t>(output.size(), UINT_MAX)));
  if (size == 0 && errno == E2BIG) fail_expansion(output.size());
  if (size == 0) fail_codec("LZF", "it cannot be unpacked");
  return size;
}

}  // namespace shardtensor::internal

#endif
