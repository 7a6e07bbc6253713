#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_HDF5

#include "shardtensor/io/formats/hdf5_filters.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "shardtensor/base/optional_parts.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/codecs.h"
#include "shardtensor/io/formats/compression.h"

namespace shardtensor::internal {
namespace {

struct Hdf5Compressor {
  // This is the number that The HDF Group has registered for the filter.
  H5Z_filter_t id;
  const char* name;
  OptionalPart part;
  size_t (*decompress)(std::span<const std::byte>, std::span<std::byte>);
};

const Hdf5Compressor* find_hdf5_compressor(H5Z_filter_t id) {
  static constexpr std::array<Hdf5Compressor, 5> kCompressors = {{
      {H5Z_FILTER_DEFLATE, "gzip", OptionalPart::kHdf5, decompress_zlib},
      {307, "bzip2", OptionalPart::kBz2, decompress_bz2},
      {32000, "LZF", OptionalPart::kLzf, decompress_lzf},
      {32001, "Blosc", OptionalPart::kBlosc, decompress_blosc},
      {32015, "zstd", OptionalPart::kZarr, decompress_zstd},
  }};
  const auto found = std::ranges::find(kCompressors, id, &Hdf5Compressor::id);
  return found != kCompressors.end() ? &*found : nullptr;
}

bool is_own_hdf5_filter(H5Z_filter_t id) {
  const Hdf5Compressor* compressor = find_hdf5_compressor(id);
  return compressor != nullptr ? has_part(compressor->part)
                               : id == H5Z_FILTER_SHUFFLE || id == H5Z_FILTER_FLETCHER32;
}

std::span<std::byte> without_fletcher32(std::span<std::byte> stored) {
  uint32_t expected = 0;
  if (stored.size() < sizeof expected) fail_codec("fletcher32", "it is too short");
  const std::span<std::byte> content = stored.first(stored.size() - sizeof expected);
  std::memcpy(&expected, content.data() + content.size(), sizeof expected);
  const uint32_t found = fletcher32(content);
  // Before release 1.6.3, HDF5 swapped the bytes of each half.
  const uint32_t swapped = (found & 0x00ff00ff) << 8 | (found >> 8 & 0x00ff00ff);
  if (expected != found && expected != swapped) fail_codec("fletcher32", "the checksum differs");
  return content;
}

}  // namespace

Hdf5Filters::Hdf5Filters(hid_t properties) {
  std::vector<std::string> names;
  for (int index = 0; index < H5Pget_nfilters(properties); ++index) {
    std::array<char, 64> name = {};
    size_t parameters = 1;
    Filter filter = {};
    filter.id = hdf5_checked(H5Pget_filter2(properties, index, nullptr, &parameters,
                                            &filter.first_parameter, name.size() - 1, name.data(),
                                            nullptr));
    filters_.push_back(filter);
    names.emplace_back(name.data());
  }
  // The only option leaves the chunks at the edges unfiltered.
  unsigned options = 0;
  hdf5_checked(H5Pget_chunk_opts(properties, &options));
  are_ours_ = can_read_raw_chunks() && options == 0 &&
              std::ranges::all_of(filters_, is_own_hdf5_filter, &Filter::id);
  for (size_t index = 0; index < filters_.size() && !are_ours_; ++index) {
    const H5Z_filter_t id = filters_[index].id;
    if (H5Zfilter_avail(id) > 0) continue;
    if (const Hdf5Compressor* compressor = find_hdf5_compressor(id))
      require_part(std::string("uses ") + compressor->name, compressor->part);
    fail_io(
        "uses the filter %d, %s, which this HDF5 lacks; write it with nothing but shuffle, "
        "fletcher32 and one of gzip, bzip2, LZF, Blosc and zstd",
        id, in_quotes(names[index]));
  }
}

std::span<std::byte> Hdf5Filters::decode(Buffers buffers, size_t stored_bytes,
                                         uint32_t skipped) const {
  std::span<std::byte> bytes = buffers.first.first(stored_bytes);
  for (auto stage = std::ssize(filters_) - 1; stage >= 0; --stage) {
    if ((skipped >> stage & 1) != 0) continue;
    const Filter& filter = filters_[stage];
    if (filter.id == H5Z_FILTER_FLETCHER32) {
      bytes = without_fletcher32(bytes);
      continue;
    }
    const std::span<std::byte> output =
        stage == 0 && !buffers.target.empty() ? buffers.target : buffers.second;
    bytes = output.first(filter.id == H5Z_FILTER_SHUFFLE
                             ? undo_shuffle(bytes, output, filter.first_parameter)
                             : find_hdf5_compressor(filter.id)->decompress(bytes, output));
    std::swap(buffers.first, buffers.second);
  }
  return bytes;
}

}  // namespace shardtensor::internal

#endif
