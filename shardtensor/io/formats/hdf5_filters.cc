#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_HDF5

#include "shardtensor/io/formats/hdf5_filters.h"

#include <algorithm>
#include <array>
#include <cstring>

#include "shardtensor/base/optional_parts.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/codecs.h"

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
  static constexpr std::array<Hdf5Compressor, 4> kCompressors = {{
      {H5Z_FILTER_DEFLATE, "gzip", OptionalPart::kHdf5, decompress_zlib},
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

// Interleaves the planes of bytes for as many of `count` elements as fill whole blocks, and returns
// their number. The fixed sizes let the compiler use vector instructions.
template <size_t kItem>
size_t interleave_byte_planes(const std::byte* from, std::byte* to, size_t count) {
  constexpr size_t kBlock = 16;
  size_t first = 0;
  for (; first + kBlock <= count; first += kBlock) {
    std::array<std::byte, kBlock * kItem> block;
    for (size_t index = 0; index < kBlock; ++index) {
#pragma GCC unroll 8
      for (size_t plane = 0; plane < kItem; ++plane)
        block[index * kItem + plane] = from[plane * count + first + index];
    }
    std::memcpy(to + first * kItem, block.data(), block.size());
  }
  return first;
}

size_t undo_hdf5_shuffle(std::span<const std::byte> from, std::span<std::byte> to, size_t item) {
  if (item == 0) fail_codec("shuffle", "its elements have no size");
  if (from.size() > to.size()) fail_expansion(to.size());
  const size_t count = from.size() / item;
  size_t done = 0;
  if (item == 2) done = interleave_byte_planes<2>(from.data(), to.data(), count);
  if (item == 4) done = interleave_byte_planes<4>(from.data(), to.data(), count);
  if (item == 8) done = interleave_byte_planes<8>(from.data(), to.data(), count);
  for (; done < count; ++done) {
    for (size_t plane = 0; plane < item; ++plane)
      to[done * item + plane] = from[plane * count + done];
  }
  // The bytes after the last whole element were not moved.
  std::ranges::copy(from.subspan(count * item), to.subspan(count * item).begin());
  return from.size();
}

// HDF5 sums big-endian pairs of bytes in ones' complement, where only a sum of zeros is 0.
uint32_t hdf5_fletcher32(std::span<const std::byte> bytes) {
  // The sums cannot overflow within one block.
  constexpr size_t kBlockBytes = 1 << 20;
  const auto reduced = [](uint64_t sum) { return sum == 0 ? 0 : (sum - 1) % 0xffff + 1; };
  uint64_t low = 0;
  uint64_t high = 0;
  while (!bytes.empty()) {
    const std::span<const std::byte> block = bytes.first(std::min(bytes.size(), kBlockBytes));
    for (size_t index = 0; index + 1 < block.size(); index += 2) {
      low += static_cast<uint64_t>(block[index]) << 8 | static_cast<uint64_t>(block[index + 1]);
      high += low;
    }
    if (block.size() % 2 != 0) {
      low += static_cast<uint64_t>(block.back()) << 8;
      high += low;
    }
    low = reduced(low);
    high = reduced(high);
    bytes = bytes.subspan(block.size());
  }
  return static_cast<uint32_t>(high << 16 | low);
}

std::span<std::byte> without_fletcher32(std::span<std::byte> stored) {
  uint32_t expected = 0;
  if (stored.size() < sizeof expected) fail_codec("fletcher32", "it is too short");
  const std::span<std::byte> content = stored.first(stored.size() - sizeof expected);
  std::memcpy(&expected, content.data() + content.size(), sizeof expected);
  const uint32_t found = hdf5_fletcher32(content);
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
        "fletcher32 and one of gzip, LZF, Blosc and zstd",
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
                             ? undo_hdf5_shuffle(bytes, output, filter.first_parameter)
                             : find_hdf5_compressor(filter.id)->decompress(bytes, output));
    std::swap(buffers.first, buffers.second);
  }
  return bytes;
}

}  // namespace shardtensor::internal

#endif
