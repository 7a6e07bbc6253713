#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_LZF

#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/codecs.h"

namespace shardtensor::internal {

size_t decompress_lzf(std::span<const std::byte>, std::span<std::byte>) {
  fail_io("is not read yet");
}

}  // namespace shardtensor::internal

#endif
