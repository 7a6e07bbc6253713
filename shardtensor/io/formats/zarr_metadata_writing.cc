// This file writes Zarr v3 metadata. Their exact text marks an array as ours, and a checkpoint
// holds a checksum of it, so its layout must not change.

#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_ZARR

#include <cmath>

#include "shardtensor/io/errors.h"
#include "shardtensor/io/folder.h"
#include "shardtensor/io/formats/json.h"
#include "shardtensor/io/formats/zarr_metadata.h"

namespace shardtensor::internal {
namespace {

Json json_of_fill(const Scalar& fill, DType dtype) {
  if (!is_complex(dtype)) return json_of_number(fill, dtype);
  const auto value = fill.to<std::complex<double>>("");
  return Json::array({json_of_real(value.real()), json_of_real(value.imag())});
}

std::string readable_text(const Json& root) {
  std::string text = text_of(root, 2);
  if (std::ssize(text) > kMaxMetadataBytes) text = text_of(root);
  if (std::ssize(text) > kMaxMetadataBytes)
    fail_io("would have %d bytes of metadata, over the limit of %d; leave some out", text.size(),
            kMaxMetadataBytes);
  return text;
}

Json zarr_extension(const char* name, const Json& configuration) {
  return {{"name", name}, {"configuration", configuration}};
}

// Returns all of an array's metadata but its data type and its fill value.
Json zarr3_array_json(const StoredEntry& entry, const Json& serializer, int zstd_level) {
  const auto list = [](const Shape& shape) {
    return Json(std::vector(shape.begin(), shape.end()));
  };
  Json root = {
      {"zarr_format", 3}, {"node_type", "array"}, {"attributes", Json::parse(entry.attributes)}};
  root["shape"] = list(entry.shape);
  root["chunk_grid"] = zarr_extension("regular", {{"chunk_shape", list(entry.chunks)}});
  root["chunk_key_encoding"] = zarr_extension("default", {{"separator", "/"}});
  for (const std::string& name : entry.dimension_names)
    root["dimension_names"].push_back(name.empty() ? Json() : Json(name));
  root["codecs"].push_back(serializer);
  if (zstd_level != 0)
    root["codecs"].push_back(zarr_extension("zstd", {{"level", zstd_level}, {"checksum", false}}));
  root["codecs"].push_back({{"name", "crc32c"}});
  return root;
}

}  // namespace

std::string written_chunk_key(const Shape& chunk_index) {
  return ZarrMetadata{.entry = {}, .has_key_prefix = true, .separator = '/'}.key_of(chunk_index);
}

std::string format_zarr3(const StoredEntry& entry, int zstd_level) {
  if (!entry.is_array) {
    return readable_text({{"zarr_format", 3},
                          {"node_type", "group"},
                          {"attributes", Json::parse(entry.attributes)}});
  }
  Json root = zarr3_array_json(entry, zarr_extension("bytes", {{"endian", "little"}}), zstd_level);
  const bool is_narrowed = entry.dtype == DType::kBFloat16;
  if (is_narrowed) root["attributes"][kNarrowedAttribute] = "bfloat16";
  root["data_type"] = to_string(is_narrowed ? DType::kFloat32 : entry.dtype);
  root["fill_value"] = json_of_fill(entry.fill_value.value_or(0), entry.dtype);
  return readable_text(root);
}

std::string format_zarr3_texts(const StoredEntry& entry, int zstd_level) {
  Json root = zarr3_array_json(entry, zarr_extension("vlen-utf8", Json::object()), zstd_level);
  root["data_type"] = "string";
  root["fill_value"] = "";
  // xarray cannot open texts with a _FillValue or an _Encoding, and takes missing_value as it does
  // the first.
  Json& attributes = root["attributes"];
  if (json_member(attributes, "_FillValue").is_string())
    attributes.emplace("missing_value", Json(attributes["_FillValue"]));
  for (const char* name : {"_FillValue", "_Encoding", "_ARRAY_DIMENSIONS"}) attributes.erase(name);
  return readable_text(root);
}

}  // namespace shardtensor::internal

#endif
