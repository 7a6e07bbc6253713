#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_ZARR

#include "shardtensor/io/formats/zarr_codec_settings.h"

#include <map>

#include "shardtensor/io/errors.h"
#include "shardtensor/tensor/npy_header.h"

namespace shardtensor::internal {
namespace {

// A type is a code such as "<f4", or a name such as "float32".
FilterType filter_type_in(const Json& value, FilterType otherwise) {
  if (value.is_null()) return otherwise;
  const std::string text = name_of(value);
  NpyHeader elements;
  with_error_subject("has a filter that", [&] {
    if (text.size() > 3 && text.find_first_of("<>|=") != 0) {
      elements.dtype = dtype_named(text);
    } else {
      parse_npy_type(text, elements);
    }
  });
  return {elements.dtype, elements.is_byte_swapped};
}

double filter_number_in(const Json& settings, const char* name) {
  const Json& value = json_member(settings, name);
  if (!value.is_number()) fail_field(name, value, "a number");
  return value.get<double>();
}

ZarrCodec numeric_filter_in(ZarrCodec::Kind kind, const Json& decoded, const Json& encoded,
                            FilterType input) {
  ZarrCodec filter = {.kind = kind, .decoded = filter_type_in(decoded, input)};
  filter.encoded = filter_type_in(encoded, filter.decoded);
  for (const DType dtype : {filter.decoded.dtype, filter.encoded.dtype}) {
    if (kind != ZarrCodec::Kind::kCast &&
        (dtype == DType::kBool || dtype == DType::kBFloat16 || is_complex(dtype)))
      fail_io("has a filter that computes in %s, which is not supported; write it without",
              to_string(dtype));
  }
  return filter;
}

ZarrCodec checksum_codec_in(ZarrCodec::Kind kind, const Json& settings, bool is_first_by_default) {
  const Json& location = json_member(settings, "location");
  if (!location.is_null() && location != "start" && location != "end")
    fail_field("checksum location", location, "start or end");
  return {.kind = kind,
          .is_checksum_first = location.is_null() ? is_first_by_default : location == "start"};
}

ZarrCodec shuffle_codec_in(const Json& settings) {
  const Json& size = json_member(settings, "elementsize");
  if (!size.is_null() && (!size.is_number_unsigned() || size.get<uint64_t>() > INT32_MAX))
    fail_field("elementsize", size, "a whole number of bytes");
  return {.kind = ZarrCodec::Kind::kShuffle,
          .shuffled_item_bytes = size.is_null() ? 4 : std::max<int64_t>(size.get<int64_t>(), 1)};
}

}  // namespace

std::optional<ZarrCodec> zarr_codec_named(const std::string& name, const Json& settings,
                                          FilterType input) {
  using enum ZarrCodec::Kind;
  static const std::map<std::string, ByteCodec> kCompressors = {
      {"blosc", ByteCodec::kBlosc}, {"bz2", ByteCodec::kBz2},   {"gzip", ByteCodec::kZlib},
      {"lz4", ByteCodec::kLz4},     {"zlib", ByteCodec::kZlib}, {"zstd", ByteCodec::kZstd}};
  const std::string id = name.starts_with("numcodecs.") ? name.substr(name.find('.') + 1) : name;
  const auto numeric = [&](ZarrCodec::Kind kind, const char* decoded = "dtype",
                           const char* encoded = "astype") {
    return numeric_filter_in(kind, json_member(settings, decoded), json_member(settings, encoded),
                             input);
  };
  if (kCompressors.contains(id))
    return ZarrCodec{.kind = kCompressor, .compressor = kCompressors.at(id)};
  if (id == "crc32c") return checksum_codec_in(kCrc32c, settings, false);
  if (id == "crc32") return checksum_codec_in(kCrc32, settings, true);
  if (id == "adler32") return checksum_codec_in(kAdler32, settings, true);
  if (id == "fletcher32") return ZarrCodec{.kind = kFletcher32};
  if (id == "shuffle") return shuffle_codec_in(settings);
  if (id == "packbits") return ZarrCodec{.kind = kPackBits, .decoded = {DType::kBool}};
  if (id == "bitround") return std::nullopt;
  if (id == "quantize") return numeric(kCast);
  if (id == "astype") return numeric(kCast, "decode_dtype", "encode_dtype");
  if (id == "delta") return numeric(kDelta);
  if (id == "fixedscaleoffset") {
    ZarrCodec filter = numeric(kScaleOffset);
    filter.scale = filter_number_in(settings, "scale");
    filter.offset = filter_number_in(settings, "offset");
    return filter;
  }
  fail_io(
      "uses the codec %s, which is not supported there; write it with zstd, Blosc, LZ4, BZ2, gzip, "
      "zlib or none",
      in_quotes(name));
}

}  // namespace shardtensor::internal

#endif
