#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_BZ2

#include <bzlib.h>

#include <memory>
#include <new>

#include "shardtensor/io/formats/codecs.h"

namespace shardtensor::internal {

size_t decompress_bz2(std::span<const std::byte> packed, std::span<std::byte> output) {
  size_t filled = 0;
  // Several streams may follow each other, as parallel compressors write them.
  do {
    bz_stream stream = {};
    if (BZ2_bzDecompressInit(&stream, /*verbosity=*/0, /*small=*/0) != BZ_OK)
      throw std::bad_alloc();
    const std::unique_ptr<bz_stream, int (*)(bz_stream*)> end(&stream, BZ2_bzDecompressEnd);
    stream.next_in = const_cast<char*>(reinterpret_cast<const char*>(packed.data()));
    stream.avail_in = static_cast<unsigned>(packed.size());
    stream.next_out = reinterpret_cast<char*>(output.data() + filled);
    stream.avail_out = static_cast<unsigned>(output.size() - filled);
    const int status = BZ2_bzDecompress(&stream);
    if (status == BZ_OK && stream.avail_out == 0 && stream.avail_in > 0)
      fail_expansion(output.size());
    if (status != BZ_STREAM_END)
      fail_codec("BZ2", status == BZ_OK ? "it ends too soon" : "a block cannot be unpacked");
    filled = output.size() - stream.avail_out;
    packed = packed.last(stream.avail_in);
  } while (!packed.empty());
  return filled;
}

}  // namespace shardtensor::internal

#endif
