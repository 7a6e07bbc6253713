#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_ZARR

#include "shardtensor/io/formats/zarr_metadata.h"

#include <absl/strings/escaping.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <charconv>
#include <cmath>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/json.h"
#include "shardtensor/io/formats/zarr_codec_settings.h"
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

// Returns the names in `list`, or an empty list unless there is one for each dimension.
std::vector<std::string> dimension_names_in(const Json& list, const Shape& shape) {
  std::vector<std::string> names;
  if (!list.is_array() || static_cast<int>(list.size()) != shape.size()) return names;
  for (const Json& name : list) names.push_back(name.is_string() ? name.get<std::string>() : "");
  return names;
}

// This is what the chunks of an array hold, at any depth of shards.
struct ZarrElements {
  Scalar fill;
  std::shared_ptr<TextTable> texts = {};
};

// The fill value of texts that are bytes is in base64.
ZarrElements text_elements(const TextLayout& layout, const Json& fill, bool is_bytes,
                           const StoredEntry& entry) {
  if (layout.is_over_limits(std::max(entry.shape.numel(), entry.chunks.numel())))
    fail_too_much_text();
  std::string text = fill.is_string() ? fill.get<std::string>() : "";
  if (is_bytes && !absl::Base64Unescape(std::string(text), &text))
    fail_field("fill value", fill, "base64");
  if (layout.kind != TextLayout::Kind::kVariable) text.resize(text.find_last_not_of('\0') + 1);
  return {int64_t{0}, std::make_shared<TextTable>(layout, std::move(text))};
}

ZarrElements zarr3_elements(const Json& type, const Json& fill, const StoredEntry& entry) {
  if (!type.is_string() && !json_member(type, "name").is_string())
    fail_field("data_type", type, "a name");
  const std::string name = name_of(type);
  if (name == "string" || name == "bytes" || name == "variable_length_bytes")
    return text_elements({}, fill, /*is_bytes=*/name != "string", entry);
  const bool is_bytes = name == "null_terminated_bytes";
  if (!is_bytes && name != "fixed_length_utf32") return {fill_in(fill, dtype_named(name))};
  const Json& length = setting_of(type, "length_bytes");
  if (!length.is_number_unsigned() || length.get<uint64_t>() > INT32_MAX ||
      (!is_bytes && length.get<int64_t>() % 4 != 0))
    fail_field("length_bytes", length, "the size of a whole number of characters");
  return text_elements({.kind = is_bytes ? TextLayout::Kind::kBytes : TextLayout::Kind::kUtf32,
                        .item_bytes = length.get<int64_t>()},
                       fill, is_bytes, entry);
}

bool is_variable_text_codec(const std::string& name) {
  return name == "vlen-utf8" || name == "vlen-bytes";
}

// Sets `is_byte_swapped` too, since the type says that in Zarr v2.
ZarrElements zarr2_elements(const Json& root, const StoredEntry& entry, bool& is_byte_swapped) {
  const Json& type = json_member(root, "dtype");
  const Json& fill = json_member(root, "fill_value");
  const Json& filters = json_member(root, "filters");
  if (!type.is_string() && !type.is_array()) fail_field("dtype", type, "one of NumPy's");
  const std::string first = filters.empty() ? "" : name_of(json_member(filters[0], "id"));
  if (type == "|O" && is_variable_text_codec(first))
    return text_elements({}, fill, /*is_bytes=*/first == "vlen-bytes", entry);
  if (const std::optional<TextLayout> layout = text_layout_of(name_of(type))) {
    is_byte_swapped = layout->is_byte_swapped;
    return text_elements(*layout, fill, layout->kind == TextLayout::Kind::kBytes, entry);
  }
  NpyHeader numbers;
  parse_npy_type(type.is_array() ? "a structured type" : name_of(type), numbers);
  is_byte_swapped = numbers.is_byte_swapped;
  return {fill_in(fill, numbers.dtype)};
}

ChunkCoding plain_coding(const Shape& chunks, const ZarrElements& elements) {
  ChunkCoding coding = {.fill = elements.fill,
                        .order = reversed_order(chunks.size()),
                        .shape = chunks,
                        .texts = elements.texts};
  std::ranges::reverse(coding.order);
  return coding;
}

bool has_variable_texts(const ChunkCoding& coding) {
  return coding.texts != nullptr && coding.texts->layout().kind == TextLayout::Kind::kVariable;
}

// Returns the type of the numbers that the next filter would get.
FilterType filtered_type(const ChunkCoding& coding) {
  return coding.codecs.empty() ? FilterType{coding.fill.dtype(), coding.is_byte_swapped}
                               : coding.codecs.back().encoded;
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
  if (!coding.codecs.empty() && coding.widest_bytes() > kMaxChunkBytes)
    fail_io("has coded chunks of %s, over the limit of %d bytes; write smaller ones",
            to_string(coding.shape), kMaxChunkBytes);
}

ChunkCoding coding_in(const Json& codecs, const Shape& chunks, const ZarrElements& elements,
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
  coding.inner = std::make_unique<ChunkCoding>(coding_in(
      setting_of(codec, "codecs"), coding.inner_shape, {coding.fill, coding.texts}, format));
  std::string unused;
  const Json& index_codecs = setting_of(codec, "index_codecs");
  coding.index = std::make_unique<ChunkCoding>(
      coding_in(index_codecs, with_dim(counts, counts.size(), 2), {UINT64_MAX}, unused));
  if (coding.index->inner != nullptr ||
      !std::ranges::all_of(coding.index->codecs, &ZarrCodec::is_checksum))
    fail_field("index codecs", index_codecs, "ones of a fixed size");
  const Json& location = setting_of(codec, "index_location");
  if (!location.is_null() && location != "start" && location != "end")
    fail_field("index location", location, "start or end");
  coding.is_index_first = location == "start";
}

// The byte order applies to the numbers that the last filter gives.
void set_byte_order(ChunkCoding& coding, const Json& endian) {
  if (!endian.is_null() && endian != "little" && endian != "big")
    fail_field("byte order", endian, "little or big");
  (coding.codecs.empty() ? coding.is_byte_swapped : coding.codecs.back().encoded.is_byte_swapped) ^=
      endian == "big";
}

ChunkCoding coding_in(const Json& codecs, const Shape& chunks, const ZarrElements& elements,
                      std::string& format) {
  if (!codecs.is_array() || codecs.size() > kMaxCodecs)
    fail_field("codecs", codecs, "a list of at most 16");
  ChunkCoding coding = plain_coding(chunks, elements);
  bool has_bytes = false;
  for (const Json& codec : codecs) {
    const std::string name = name_of(codec);
    format += ", " + name;
    if (!has_bytes && name == "transpose") {
      // Filters are undone on the bytes as they lie, which a later transposition would reorder.
      if (std::ranges::any_of(coding.codecs, [](const ZarrCodec& filter) {
            return filter.kind == ZarrCodec::Kind::kDelta ||
                   filter.kind == ZarrCodec::Kind::kPackBits;
          }))
        fail_field("codecs", codecs, "any transpose before delta and packbits");
      transpose_by(coding, setting_of(codec, "order"));
    } else if (!has_bytes && name == "sharding_indexed") {
      if (!coding.codecs.empty()) fail_field("codecs", codecs, "its filters within the shards");
      shard_by(coding, codec, format);
      has_bytes = true;
    } else if (!has_bytes &&
               (name == "bytes" || name == "endian" || is_variable_text_codec(name))) {
      if (is_variable_text_codec(name) != has_variable_texts(coding))
        fail_field("codecs", codecs, "ones that suit its data type");
      set_byte_order(coding, setting_of(codec, "endian"));
      has_bytes = true;
    } else if (const std::optional<ZarrCodec> next = zarr_codec_named(
                   name, json_member(codec, "configuration"), filtered_type(coding))) {
      if (next->is_filter() == has_bytes)
        fail_field("codecs", codecs, "filters, then bytes or sharding_indexed, then compressors");
      if (next->is_filter() &&
          (coding.texts != nullptr || next->decoded.dtype != filtered_type(coding).dtype))
        fail_field("codecs", codecs, "filters that suit its data type");
      coding.codecs.push_back(*next);
    }
  }
  if (!has_bytes) fail_field("codecs", codecs, "bytes or sharding_indexed among them");
  check_chunk_size(coding);
  return coding;
}

// In Zarr v2 the filters and the compressor all take bytes, in the order in which they are stored.
void add_zarr2_codecs(ChunkCoding& coding, const Json& root, std::string& format) {
  Json codecs = json_member(root, "filters");
  if (const Json& compressor = json_member(root, "compressor"); !compressor.is_null())
    codecs.push_back(compressor);
  for (size_t index = 0; index < codecs.size(); ++index) {
    const std::string name = name_of(json_member(codecs[index], "id"));
    format += ", " + name;
    if (index == 0 && has_variable_texts(coding)) continue;
    if (const auto next = zarr_codec_named(name, codecs[index], filtered_type(coding)))
      coding.codecs.push_back(*next);
  }
  check_chunk_size(coding);
}

char separator_in(const Json& value, char otherwise) {
  if (value.is_null()) return otherwise;
  if (value != "." && value != "/") fail_field("separator", value, ". or /");
  return value.get<std::string>()[0];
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
bool is_written_here(const std::string& text, const Json& root, const ZarrMetadata& metadata) {
  const Json& codecs = root["codecs"];
  if (codecs.size() < 2 || name_of(codecs.back()) != "crc32c") return false;
  const Json& level = setting_of(codecs[1], "level");
  const auto format = metadata.coding.texts != nullptr ? format_zarr3_texts : format_zarr3;
  return text == format(metadata.entry, level.is_number_integer() ? level.get<int>() : 0);
}

}  // namespace

std::string ZarrMetadata::key_of(const Shape& chunk_index) const {
  const std::string numbers = absl::StrJoin(chunk_index, std::string(1, separator));
  if (chunk_index.empty()) return has_key_prefix ? "c" : "0";
  return has_key_prefix ? std::string{'c', separator} + numbers : numbers;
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
    const ZarrElements elements =
        zarr3_elements(json_member(root, "data_type"), json_member(root, "fill_value"), entry);
    entry.dtype = elements.fill.dtype();
    metadata.coding = coding_in(json_member(root, "codecs"), entry.chunks, elements, entry.format);
    if (const ChunkCoding& coding = metadata.coding; coding.inner != nullptr) {
      entry.inner_chunks = coding.inner_shape;
      for (int dim = 0; dim < entry.shape.size(); ++dim)
        entry.inner_chunks[coding.order[dim]] = coding.inner_shape[dim];
    }
    if (elements.texts == nullptr) entry.fill_value = elements.fill;
    entry.dimension_names = dimension_names_in(json_member(root, "dimension_names"), entry.shape);
    if (entry.dtype == DType::kFloat32 &&
        json_member(attributes, kNarrowedAttribute) == "bfloat16") {
      entry.dtype = DType::kBFloat16;
      attributes.erase(kNarrowedAttribute);
    }
  }
  entry.attributes = text_of(attributes);
  metadata.is_ours = entry.is_array && is_written_here(text, root, metadata);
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
  if (!filters.is_null() && (!filters.is_array() || filters.size() > kMaxCodecs))
    fail_field("filters", filters, "a list of at most 16");
  StoredEntry& entry = metadata.entry;
  entry.shape = extents_in("shape", json_member(root, "shape"));
  entry.chunks = chunks_in(json_member(root, "chunks"), entry.shape);
  bool is_byte_swapped = false;
  const ZarrElements elements = zarr2_elements(root, entry, is_byte_swapped);
  entry.dtype = elements.fill.dtype();
  metadata.separator = separator_in(json_member(root, "dimension_separator"), '.');
  metadata.coding = plain_coding(entry.chunks, elements);
  if (!json_member(root, "fill_value").is_null() && elements.texts == nullptr)
    entry.fill_value = elements.fill;
  // In Zarr v2, xarray keeps the names of dimensions in this attribute.
  entry.dimension_names =
      dimension_names_in(json_member(parsed_attributes, "_ARRAY_DIMENSIONS"), entry.shape);
  metadata.coding.is_byte_swapped = is_byte_swapped;
  transpose_by(metadata.coding, order);
  if (order == "F") entry.format += ", Fortran order";
  add_zarr2_codecs(metadata.coding, root, entry.format);
  return metadata;
}

ZarrRole zarr3_role(const std::string& text, const std::string& name) {
  const Json root = parse_object(text, name);
  if (json_member(root, "node_type") != "group") return ZarrRole::kNotGroup;
  return json_member(root, "consolidated_metadata").is_null() ? ZarrRole::kGroup
                                                              : ZarrRole::kConsolidatedGroup;
}

}  // namespace shardtensor::internal

#endif
