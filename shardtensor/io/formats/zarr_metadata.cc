#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_ZARR

#include "shardtensor/io/formats/zarr_metadata.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <charconv>
#include <cmath>
#include <map>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/folder.h"
#include "shardtensor/io/formats/json.h"
#include "shardtensor/tensor/npy_header.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {
namespace {

constexpr int64_t kMaxShardIndexBytes = 64 << 20;
constexpr size_t kMaxCodecs = 16;

const Json& setting_of(const Json& extension, const char* name) {
  return json_member(json_member(extension, "configuration"), name);
}

Shape chunks_in(const Json& list, const Shape& shape) {
  Shape chunks = extents_in("chunk shape", list);
  if (shape.numel() == 0) std::ranges::replace(chunks, 0, 1);
  if (chunks.size() != shape.size() || chunks.numel() == 0)
    fail_field("chunk shape", list, "a positive extent for each dimension");
  return chunks;
}

Scalar fill_in(const Json& value, DType dtype) {
  if (value.is_null()) return Scalar(0).to(dtype, "");
  if (is_complex(dtype) && value.is_array() && value.size() == 2) {
    std::array<std::byte, 16> parts = {};
    const int64_t size = item_size(real_dtype(dtype));
    for (const int part : {0, 1})
      std::copy_n(fill_in(value[part], real_dtype(dtype)).data(), size,
                  parts.begin() + part * size);
    return {dtype, parts.data()};
  }
  const std::string text = value.is_string() ? value.get<std::string>() : "";
  if (uint64_t bits = 0; text.starts_with("0x") && std::ssize(text) == 2 + 2 * item_size(dtype) &&
                         !is_complex(dtype)) {
    if (std::from_chars(&text[2], text.data() + text.size(), bits, 16).ptr ==
        text.data() + text.size())
      return {dtype, &bits};
  }
  std::optional<Scalar> number;
  if (value.is_boolean()) number = value.get<bool>();
  if (value.is_number())
    number = value.is_number_float()      ? Scalar(value.get<double>())
             : value.is_number_unsigned() ? Scalar(value.get<uint64_t>())
                                          : Scalar(value.get<int64_t>());
  if (text == "NaN") number = std::numeric_limits<double>::quiet_NaN();
  if (text == "Infinity" || text == "-Infinity") number = text[0] == '-' ? -HUGE_VAL : HUGE_VAL;
  if (!number) fail_field("fill value", value, "a number");
  return number->to(dtype, "has a fill value that does not fit");
}

Json json_of_real(double value) {
  if (std::isfinite(value)) return value;
  return std::isnan(value) ? "NaN" : value < 0 ? "-Infinity" : "Infinity";
}

Json json_of_fill(const Scalar& fill, DType dtype) {
  if (dtype == DType::kBool) return fill.to<bool>("");
  if (dtype == DType::kUInt64) return fill.to<uint64_t>("");
  if (!is_inexact(dtype)) return fill.to<int64_t>("");
  if (!is_complex(dtype)) return json_of_real(fill.to<double>(""));
  const auto value = fill.to<std::complex<double>>("");
  return Json::array({json_of_real(value.real()), json_of_real(value.imag())});
}

// Returns the names in `list`, or an empty list unless there is one for each dimension.
std::vector<std::string> dimension_names_in(const Json& list, const Shape& shape) {
  std::vector<std::string> names;
  if (!list.is_array() || static_cast<int>(list.size()) != shape.size()) return names;
  for (const Json& name : list) names.push_back(name.is_string() ? name.get<std::string>() : "");
  return names;
}

ByteCodec byte_codec_named(const std::string& name) {
  using enum ByteCodec;
  const std::map<std::string, ByteCodec> known = {
      {"zlib", kZlib}, {"gzip", kZlib}, {"zstd", kZstd}, {"blosc", kBlosc}, {"crc32c", kCrc32c}};
  const auto found =
      known.find(name.starts_with("numcodecs.") ? name.substr(name.find('.') + 1) : name);
  if (found == known.end())
    fail_io(
        "uses the codec %s, which is not supported there; write it with zstd, Blosc, gzip, zlib or "
        "none",
        in_quotes(name));
  return found->second;
}

ChunkCoding plain_coding(const Shape& chunks, const Scalar& fill) {
  ChunkCoding coding = {fill, reversed_order(chunks.size()), chunks};
  std::ranges::reverse(coding.order);
  return coding;
}

void transpose_by(ChunkCoding& coding, const Json& setting) {
  std::vector<int> order = reversed_order(coding.shape.size());
  if (setting == "C") return;
  if (setting != "F") {
    const Shape given = extents_in("order", setting);
    if (!std::ranges::is_permutation(given, order))
      fail_field("order", setting, "a permutation of the dimensions");
    order.assign(given.begin(), given.end());
  }
  coding.shape = permuted(coding.shape, order);
  for (int& dim : order) dim = coding.order[dim];
  coding.order = order;
}

void check_chunk_size(const ChunkCoding& coding) {
  const int64_t bytes = coding.shape.numel() * item_size(coding.fill.dtype());
  if (!coding.byte_codecs.empty() && bytes > kMaxChunkBytes)
    fail_io("has coded chunks of %d bytes, over the limit of %d; write smaller ones", bytes,
            kMaxChunkBytes);
}

ChunkCoding coding_in(const Json& codecs, const Shape& chunks, const Scalar& fill,
                      std::string& format);

void shard_by(ChunkCoding& coding, const Json& codec, std::string& format) {
  const Json& inner = setting_of(codec, "chunk_shape");
  coding.inner_shape = chunks_in(inner, coding.shape);
  Shape counts = coding.shape;
  for (int dim = 0; dim < counts.size(); ++dim) {
    if (counts[dim] % coding.inner_shape[dim] != 0)
      fail_field("inner chunk shape", inner, "one that divides the shard's");
    counts[dim] /= coding.inner_shape[dim];
  }
  if (counts.size() == kMaxDims || counts.numel() > kMaxShardIndexBytes / 16)
    fail_io("has shards of %s chunks, over the limit of %d; write smaller ones", to_string(counts),
            kMaxShardIndexBytes / 16);
  format += " of " + to_string(coding.inner_shape);
  coding.inner = std::make_unique<ChunkCoding>(
      coding_in(setting_of(codec, "codecs"), coding.inner_shape, coding.fill, format));
  std::string unused;
  const Json& index_codecs = setting_of(codec, "index_codecs");
  coding.index = std::make_unique<ChunkCoding>(
      coding_in(index_codecs, with_dim(counts, counts.size(), 2), UINT64_MAX, unused));
  if (coding.index->inner != nullptr ||
      std::ranges::count(coding.index->byte_codecs, ByteCodec::kCrc32c) !=
          std::ssize(coding.index->byte_codecs))
    fail_field("index codecs", index_codecs, "ones of a fixed size");
  const Json& location = setting_of(codec, "index_location");
  if (!location.is_null() && location != "start" && location != "end")
    fail_field("index location", location, "start or end");
  coding.is_index_first = location == "start";
}

ChunkCoding coding_in(const Json& codecs, const Shape& chunks, const Scalar& fill,
                      std::string& format) {
  if (!codecs.is_array() || codecs.size() > kMaxCodecs)
    fail_field("codecs", codecs, "a list of at most 16");
  ChunkCoding coding = plain_coding(chunks, fill);
  bool has_bytes = false;
  for (const Json& codec : codecs) {
    const std::string name = name_of(codec);
    format += ", " + name;
    if (!has_bytes && name == "transpose") {
      transpose_by(coding, setting_of(codec, "order"));
    } else if (!has_bytes && name == "sharding_indexed") {
      shard_by(coding, codec, format);
      has_bytes = true;
    } else if (!has_bytes && (name == "bytes" || name == "endian")) {
      const Json& endian = setting_of(codec, "endian");
      if (!endian.is_null() && endian != "little" && endian != "big")
        fail_field("byte order", endian, "little or big");
      coding.is_byte_swapped = endian == "big";
      has_bytes = true;
    } else {
      coding.byte_codecs.push_back(byte_codec_named(name));
      if (!has_bytes) break;
    }
  }
  if (!has_bytes) fail_field("codecs", codecs, "bytes or sharding_indexed before any compressor");
  check_chunk_size(coding);
  return coding;
}

char separator_in(const Json& value, char otherwise) {
  if (value.is_null()) return otherwise;
  if (value != "." && value != "/") fail_field("separator", value, ". or /");
  return value.get<std::string>()[0];
}

std::string readable_text(const Json& root) {
  std::string text = text_of(root, 2);
  if (std::ssize(text) > kMaxMetadataBytes) text = text_of(root);
  if (std::ssize(text) > kMaxMetadataBytes)
    fail_io("would have %d bytes of metadata, over the limit of %d; leave some out", text.size(),
            kMaxMetadataBytes);
  return text;
}

void check_extensions(const Json& root) {
  constexpr std::array<std::string_view, 12> kKnown = {
      "zarr_format",           "node_type",      "shape",  "data_type",  "chunk_grid",
      "chunk_key_encoding",    "fill_value",     "codecs", "attributes", "dimension_names",
      "consolidated_metadata", "must_understand"};
  for (const auto& [name, value] : root.items()) {
    if (std::ranges::count(kKnown, name) == 0 && !value.empty() &&
        json_member(value, "must_understand") != false)
      fail_io("uses the extension %s, which is not supported; write it without", in_quotes(name));
  }
}

// Recognises this library's arrays by the exact layout of their zarr.json, which other writers
// change when they rewrite it. An attribute would be a poor mark: xarray would show it, and other
// writers would copy it to arrays that leave out empty chunks.
bool is_written_here(const std::string& text, const Json& root, const StoredEntry& entry) {
  const Json& codecs = root["codecs"];
  if (codecs.size() < 2 || name_of(codecs.back()) != "crc32c") return false;
  const Json& level = setting_of(codecs[1], "level");
  return text == format_zarr3(entry, level.is_number_integer() ? level.get<int>() : 0);
}

}  // namespace

std::string ZarrMetadata::key_of(const Shape& chunk_index) const {
  const std::string numbers = absl::StrJoin(chunk_index, std::string(1, separator));
  if (chunk_index.empty()) return has_key_prefix ? "c" : "0";
  return has_key_prefix ? std::string{'c', separator} + numbers : numbers;
}

std::string written_chunk_key(const Shape& chunk_index) {
  return ZarrMetadata{.entry = {}, .has_key_prefix = true, .separator = '/'}.key_of(chunk_index);
}

ZarrMetadata parse_zarr3(const std::string& text) {
  const Json root = parse_object(text, "zarr.json");
  const Json& type = json_member(root, "node_type");
  if (json_member(root, "zarr_format") != 3)
    fail_field("zarr_format", json_member(root, "zarr_format"), "3 in a zarr.json");
  if (type != "array" && type != "group") fail_field("node_type", type, "array or group");
  check_extensions(root);
  ZarrMetadata metadata = {{"", type == "array", "Zarr v3"}};
  StoredEntry& entry = metadata.entry;
  Json attributes =
      json_member(root, "attributes").is_object() ? root["attributes"] : Json::object();
  if (entry.is_array) {
    const Json& grid = json_member(root, "chunk_grid");
    const Json& keys = json_member(root, "chunk_key_encoding");
    if (name_of(grid) != "regular") fail_field("chunk grid", grid, "a regular one");
    if (name_of(keys) != "default" && name_of(keys) != "v2")
      fail_field("chunk key encoding", keys, "default or v2");
    metadata.has_key_prefix = name_of(keys) == "default";
    metadata.separator =
        separator_in(setting_of(keys, "separator"), metadata.has_key_prefix ? '/' : '.');
    entry.shape = extents_in("shape", json_member(root, "shape"));
    entry.chunks = chunks_in(setting_of(grid, "chunk_shape"), entry.shape);
    entry.dtype = dtype_named(name_of(json_member(root, "data_type")));
    metadata.coding =
        coding_in(json_member(root, "codecs"), entry.chunks,
                  fill_in(json_member(root, "fill_value"), entry.dtype), entry.format);
    entry.fill_value = metadata.coding.fill;
    entry.dimension_names = dimension_names_in(json_member(root, "dimension_names"), entry.shape);
    if (entry.dtype == DType::kFloat32 &&
        json_member(attributes, kNarrowedAttribute) == "bfloat16") {
      entry.dtype = DType::kBFloat16;
      attributes.erase(kNarrowedAttribute);
    }
  }
  entry.attributes = text_of(attributes);
  metadata.is_ours = entry.is_array && is_written_here(text, root, entry);
  return metadata;
}

ZarrMetadata parse_zarr2(const std::optional<std::string>& array, const std::string& attributes) {
  const Json parsed_attributes = parse_object(attributes, ".zattrs");
  ZarrMetadata metadata = {{"", array.has_value(), "Zarr v2", text_of(parsed_attributes)}};
  if (!array) return metadata;
  const Json root = parse_object(*array, ".zarray");
  const Json& order = json_member(root, "order");
  const Json& filters = json_member(root, "filters");
  if (json_member(root, "zarr_format") != 2)
    fail_field("zarr_format", json_member(root, "zarr_format"), "2 in a .zarray");
  if (order != "C" && order != "F") fail_field("order", order, "C or F");
  if (!filters.empty()) fail_field("filters", filters, "none, since they are not supported");
  StoredEntry& entry = metadata.entry;
  NpyHeader elements;
  parse_npy_type(name_of(json_member(root, "dtype")), elements);
  entry.dtype = elements.dtype;
  entry.shape = extents_in("shape", json_member(root, "shape"));
  entry.chunks = chunks_in(json_member(root, "chunks"), entry.shape);
  metadata.separator = separator_in(json_member(root, "dimension_separator"), '.');
  metadata.coding =
      plain_coding(entry.chunks, fill_in(json_member(root, "fill_value"), entry.dtype));
  if (!json_member(root, "fill_value").is_null()) entry.fill_value = metadata.coding.fill;
  // In Zarr v2, xarray keeps the names of dimensions in this attribute.
  entry.dimension_names =
      dimension_names_in(json_member(parsed_attributes, "_ARRAY_DIMENSIONS"), entry.shape);
  metadata.coding.is_byte_swapped = elements.is_byte_swapped;
  transpose_by(metadata.coding, order);
  if (order == "F") entry.format += ", Fortran order";
  if (const Json& compressor = json_member(root, "compressor"); !compressor.is_null()) {
    const std::string name = name_of(json_member(compressor, "id"));
    metadata.coding.byte_codecs = {byte_codec_named(name)};
    entry.format += ", " + name;
  }
  check_chunk_size(metadata.coding);
  return metadata;
}

ZarrRole zarr3_role(const std::string& text, const std::string& name) {
  const Json root = parse_object(text, name);
  if (json_member(root, "node_type") != "group") return ZarrRole::kNotGroup;
  return json_member(root, "consolidated_metadata").is_null() ? ZarrRole::kGroup
                                                              : ZarrRole::kConsolidatedGroup;
}

std::string format_zarr3(const StoredEntry& entry, int zstd_level) {
  Json root = {{"zarr_format", 3},
               {"node_type", entry.is_array ? "array" : "group"},
               {"attributes", Json::parse(entry.attributes)}};
  if (!entry.is_array) return readable_text(root);
  const auto extension = [](const char* name, const Json& configuration) {
    return Json{{"name", name}, {"configuration", configuration}};
  };
  const auto list = [](const Shape& shape) {
    return Json(std::vector(shape.begin(), shape.end()));
  };
  const bool is_narrowed = entry.dtype == DType::kBFloat16;
  if (is_narrowed) root["attributes"][kNarrowedAttribute] = "bfloat16";
  root["shape"] = list(entry.shape);
  root["data_type"] = to_string(is_narrowed ? DType::kFloat32 : entry.dtype);
  root["chunk_grid"] = extension("regular", {{"chunk_shape", list(entry.chunks)}});
  root["chunk_key_encoding"] = extension("default", {{"separator", "/"}});
  root["fill_value"] = json_of_fill(entry.fill_value.value_or(0), entry.dtype);
  for (const std::string& name : entry.dimension_names)
    root["dimension_names"].push_back(name.empty() ? Json() : Json(name));
  root["codecs"].push_back(extension("bytes", {{"endian", "little"}}));
  if (zstd_level != 0)
    root["codecs"].push_back(extension("zstd", {{"level", zstd_level}, {"checksum", false}}));
  root["codecs"].push_back({{"name", "crc32c"}});
  return readable_text(root);
}

}  // namespace shardtensor::internal

#endif
