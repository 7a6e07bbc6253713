#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_ZARR

#include "shardtensor/io/formats/zarr_codecs.h"

#include <zlib.h>

#include <algorithm>
#include <cstring>
#include <vector>

#include "shardtensor/base/strided/cast.h"
#include "shardtensor/base/strided/copy.h"
#include "shardtensor/io/formats/codecs.h"
#include "shardtensor/tensor/npy_header.h"

namespace shardtensor::internal {
namespace {

std::span<std::byte> filter_output(std::span<std::byte> output, size_t size) {
  if (size > output.size()) fail_expansion(output.size());
  return output.first(size);
}

int64_t whole_items_in(std::span<const std::byte> stored, int64_t item_bytes) {
  if (std::ssize(stored) % item_bytes != 0) fail_codec("a filter", "it ends within an element");
  return std::ssize(stored) / item_bytes;
}

// The first byte says how many bits of the last one are padding.
std::span<std::byte> unpack_bools(std::span<const std::byte> stored, std::span<std::byte> output) {
  if (stored.size() < 2 || stored[0] > std::byte{7}) fail_codec("packbits", "its header is wrong");
  output = filter_output(output, 8 * (stored.size() - 1) - static_cast<size_t>(stored[0]));
  for (size_t index = 0; index < output.size(); ++index)
    output[index] = stored[1 + index / 8] >> (7 - index % 8) & std::byte{1};
  return output;
}

// Returns the dtype in which NumPy computes a filter, so that the results round alike.
DType filter_arithmetic_dtype(const ZarrCodec& filter) {
  const DType encoded = filter.encoded.dtype;
  const DType decoded = filter.decoded.dtype;
  if (filter.kind == ZarrCodec::Kind::kScaleOffset)
    return is_inexact(encoded) ? encoded : DType::kFloat64;
  if (!is_inexact(encoded) && !is_inexact(decoded)) return DType::kUInt64;
  const auto float_bytes = [](DType dtype) {
    return item_size(dtype) * (is_inexact(dtype) ? 1 : 2);
  };
  const int64_t bytes = std::max(float_bytes(encoded), float_bytes(decoded));
  return bytes == 2 ? DType::kFloat16 : bytes == 4 ? DType::kFloat32 : DType::kFloat64;
}

// Undoes a delta, or a scale and an offset, in the arithmetic of `T`.
template <typename T>
void undo_arithmetic(const ZarrCodec& filter, const Region& to, const Region& from) {
  std::vector<T> block;
  // Adding to a negative zero keeps the sign of a first element that is zero.
  auto sum = static_cast<T>(-0.0);
  for (int64_t done = 0; done < to.shape[0]; done += std::ssize(block)) {
    block.resize(std::min<int64_t>(to.shape[0] - done, 4096));
    const Box box = {{done}, {std::ssize(block)}};
    const Region values = compact_region(block.data(), dtype_of<T>(), box.shape);
    cast(values, from.subregion(box));
    if (filter.kind == ZarrCodec::Kind::kDelta) {
      for (T& value : block) value = sum = static_cast<T>(sum + value);
    } else {
      const auto scale = static_cast<T>(filter.scale);
      const auto offset = static_cast<T>(filter.offset);
      for (T& value : block) value = static_cast<T>(static_cast<T>(value / scale) + offset);
    }
    cast(to.subregion(box), values);
  }
}

std::span<std::byte> undo_numeric_filter(const ZarrCodec& filter, std::span<std::byte> stored,
                                         std::span<std::byte> output) {
  const int64_t count = whole_items_in(stored, item_size(filter.encoded.dtype));
  output = filter_output(output, count * item_size(filter.decoded.dtype));
  normalize_elements(stored, filter.encoded.dtype, filter.encoded.is_byte_swapped);
  const Region from = compact_region(stored.data(), filter.encoded.dtype, {count});
  const Region to = compact_region(output.data(), filter.decoded.dtype, {count});
  const DType arithmetic = filter_arithmetic_dtype(filter);
  if (filter.kind == ZarrCodec::Kind::kCast) {
    cast(to, from);
  } else if (arithmetic == DType::kUInt64) {
    undo_arithmetic<uint64_t>(filter, to, from);
  } else if (arithmetic == DType::kFloat16) {
    undo_arithmetic<Float16>(filter, to, from);
  } else if (arithmetic == DType::kFloat32) {
    undo_arithmetic<float>(filter, to, from);
  } else {
    undo_arithmetic<double>(filter, to, from);
  }
  normalize_elements(output, filter.decoded.dtype, filter.decoded.is_byte_swapped);
  return output;
}

}  // namespace

int64_t ZarrCodec::encoded_bytes(int64_t decoded_bytes) const {
  if (kind == Kind::kCompressor) return decoded_bytes + decoded_bytes / 4 + (64 << 10);
  if (is_checksum()) return decoded_bytes + 4;
  if (kind == Kind::kPackBits) return 1 + (decoded_bytes + 7) / 8;
  return decoded_bytes / item_size(decoded.dtype) * item_size(encoded.dtype);
}

std::span<std::byte> ZarrCodec::checked_content(std::span<std::byte> stored) const {
  const char* name = kind == Kind::kCrc32c    ? "crc32c"
                     : kind == Kind::kCrc32   ? "crc32"
                     : kind == Kind::kAdler32 ? "adler32"
                                              : "fletcher32";
  uint32_t expected = 0;
  if (stored.size() < sizeof expected) fail_codec(name, "it is too short");
  const std::span<std::byte> content = stored.first(stored.size() - sizeof expected);
  std::memcpy(&expected, stored.data() + (is_checksum_first ? 0 : content.size()), sizeof expected);
  // The content moves to the start, which is aligned for any element.
  if (is_checksum_first)
    std::memmove(content.data(), content.data() + sizeof expected, content.size());
  const auto* data = reinterpret_cast<const Bytef*>(content.data());
  const uLong found = kind == Kind::kCrc32c    ? crc32c(content)
                      : kind == Kind::kCrc32   ? crc32_z(0, data, content.size())
                      : kind == Kind::kAdler32 ? adler32_z(1, data, content.size())
                                               : fletcher32(content);
  if (found != expected) fail_codec(name, "the checksum differs");
  return content;
}

std::span<std::byte> ZarrCodec::decode(std::span<std::byte> stored,
                                       std::span<std::byte> output) const {
  if (kind == Kind::kCompressor) return decompress(compressor, stored, output);
  if (kind == Kind::kPackBits) return unpack_bools(stored, output);
  if (kind != Kind::kShuffle) return undo_numeric_filter(*this, stored, output);
  whole_items_in(stored, shuffled_item_bytes);
  return output.first(undo_shuffle(stored, output, shuffled_item_bytes));
}

}  // namespace shardtensor::internal

#endif
