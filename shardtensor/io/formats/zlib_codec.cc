#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_ZARR || SHARDTENSOR_WITH_HDF5

#include <zlib.h>

#include <memory>
#include <new>

#include "shardtensor/io/formats/codecs.h"

namespace shardtensor::internal {

size_t decompress_zlib(std::span<const std::byte> packed, std::span<std::byte> output) {
  constexpr int kZlibOrGzip = 32 + MAX_WBITS;
  z_stream stream = {};
  if (inflateInit2(&stream, kZlibOrGzip) != Z_OK) throw std::bad_alloc();
  const std::unique_ptr<z_stream, int (*)(z_streamp)> end(&stream, inflateEnd);
  stream.next_in = const_cast<Bytef*>(reinterpret_cast<const Bytef*>(packed.data()));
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

}  // namespace shardtensor::internal

#endif
