// The source files of an optional format compile to nothing in a build that leaves it out. This
// file then defines the functions by which the rest of the library reaches that format.

#include "shardtensor/base/optional_parts.h"
#include "shardtensor/build_options.h"
#include "shardtensor/io/checkpoint/manifest.h"
#include "shardtensor/io/consolidated_group.h"
#include "shardtensor/io/data/attributes.h"
#include "shardtensor/io/formats/cf_encoding.h"
#include "shardtensor/io/formats/codecs.h"
#include "shardtensor/io/formats/safetensors_header.h"
#include "shardtensor/io/formats/zarr_metadata.h"
#include "shardtensor/io/store.h"

namespace shardtensor::internal {

#if !SHARDTENSOR_WITH_BLOSC
size_t decompress_blosc(std::span<const std::byte>, std::span<std::byte>) {
  fail_missing_part("uses Blosc", OptionalPart::kBlosc);
}
#endif

#if !SHARDTENSOR_WITH_BZ2
size_t decompress_bz2(std::span<const std::byte>, std::span<std::byte>) {
  fail_missing_part("uses BZ2", OptionalPart::kBz2);
}
#endif

#if !SHARDTENSOR_WITH_LZ4
size_t decompress_lz4(std::span<const std::byte>, std::span<std::byte>) {
  fail_missing_part("uses LZ4", OptionalPart::kLz4);
}
#endif

#if !SHARDTENSOR_WITH_LZF
size_t decompress_lzf(std::span<const std::byte>, std::span<std::byte>) {
  fail_missing_part("uses LZF", OptionalPart::kLzf);
}
#endif

#if !SHARDTENSOR_WITH_NETCDF
std::unique_ptr<StoreNode> open_classic_netcdf(const std::string&) {
  fail_missing_part("is a classic NetCDF file", OptionalPart::kNetcdf);
}
#endif

#if !SHARDTENSOR_WITH_HDF5
std::unique_ptr<StoreNode> open_hdf5(const std::string&) {
  fail_missing_part("is an HDF5 file", OptionalPart::kHdf5);
}
#endif

#if !SHARDTENSOR_WITH_JSON
std::unique_ptr<StoreNode> open_memmaps(const std::shared_ptr<const Folder>& folder,
                                        const std::string& key) {
  for (const char* name : {"meta.json", "_tensordict/meta.json"}) {
    if (folder->open(joined_key(key, name)) != nullptr)
      fail_missing_part("is a TensorDict folder", OptionalPart::kJson);
  }
  return nullptr;
}

std::unique_ptr<StoreNode> open_safetensors(std::unique_ptr<ByteSource>) {
  fail_missing_part("is a safetensors file", OptionalPart::kJson);
}

std::unique_ptr<StoreNode> open_safetensors_index(const std::string&) {
  fail_missing_part("is JSON, as an index of safetensors files is", OptionalPart::kJson);
}
#endif

#if !SHARDTENSOR_WITH_JSON && !SHARDTENSOR_WITH_ZARR
std::string format_safetensors_header(const SafetensorsHeader&) {
  fail_missing_part("would be a safetensors file", OptionalPart::kJson);
}
#endif

#if !SHARDTENSOR_WITH_NPZ
std::unique_ptr<StoreNode> open_zip(const std::string&) {
  fail_missing_part("is a zip archive", OptionalPart::kNpz);
}
#endif

#if !SHARDTENSOR_WITH_ZARR
namespace {

[[noreturn]] void fail_without_zarr() { fail_missing_part("is Zarr", OptionalPart::kZarr); }

}  // namespace

std::unique_ptr<StoreNode> open_zarr(const std::shared_ptr<const FileTree>& files,
                                     const std::string& key, bool) {
  for (const char* name : {"zarr.json", ".zarray", ".zgroup"}) {
    if (files->open(joined_key(key, name)) != nullptr) fail_without_zarr();
  }
  return nullptr;
}

// Every public call checks for Zarr before it would come to one of these.
ZarrMetadata parse_zarr3(const std::string&) { fail_without_zarr(); }
ZarrRole zarr3_role(const std::string&, const std::string&) { fail_without_zarr(); }
std::string format_zarr3(const StoredEntry&, int) { fail_without_zarr(); }
std::string format_zarr3_texts(const StoredEntry&, int) { fail_without_zarr(); }
std::string written_chunk_key(const Shape&) { fail_without_zarr(); }
std::vector<std::byte> packed_chunk(std::span<const std::byte>, int) { fail_without_zarr(); }
size_t decompress_zstd(std::span<const std::byte>, std::span<std::byte>) { fail_without_zarr(); }
std::string format_manifest(const Manifest&) { fail_without_zarr(); }
Manifest parse_manifest(const std::string&) { fail_without_zarr(); }
std::string format_consolidated(const ConsolidatedGroup&) { fail_without_zarr(); }
std::optional<ConsolidatedGroup> parse_consolidated(const std::string&) { fail_without_zarr(); }
std::string format_attributes(const Attributes&) { fail_without_zarr(); }
LengthsByDimension dimension_lengths_in(const std::string&) { fail_without_zarr(); }
#endif

#if !SHARDTENSOR_WITH_ZARR && !SHARDTENSOR_WITH_HDF5
size_t decompress_zlib(std::span<const std::byte>, std::span<std::byte>) { fail_without_zarr(); }
std::string attributes_for_zarr3(const StoredEntry&) { fail_without_zarr(); }

// The remaining formats have no attributes.
CfEncoding cf_encoding_of(const StoreNode& array) {
  return {.element_dtype = array.entry().dtype, .decoded_dtype = array.entry().dtype};
}
std::vector<std::string> attribute_names(const std::string&) { return {}; }
std::string attribute_text(const std::string&, const std::string&) { return {}; }
Tensor attribute_tensor(const std::string&, const std::string&) { return {}; }
#endif

}  // namespace shardtensor::internal
