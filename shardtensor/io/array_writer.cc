#include "shardtensor/io/array_writer.h"

#include <atomic>
#include <filesystem>

#include "shardtensor/base/optional_parts.h"
#include "shardtensor/base/strided/cast.h"
#include "shardtensor/base/util/file.h"
#include "shardtensor/io/checkpoint/manifest.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/zarr_metadata.h"
#include "shardtensor/tensor/npy_header.h"

namespace shardtensor::internal {
namespace {

constexpr int64_t kChunkBytes = 2 << 20;
constexpr int64_t kMaxKeptChunkBytes = 256 << 20;
constexpr int kMaxZstdLevel = 22;

// Returns chunks that consist of whole chunks of `source`, so that copying decodes each of those
// only once. `merge` gets the number of chunks along each dimension, the bytes of one, and `bytes`.
// The result is empty if the source has no chunks, or huge ones.
Shape chunks_following(const StoredEntry& source, Shape (*merge)(const Shape&, int64_t, int64_t),
                       int64_t bytes) {
  Shape chunks = source.smallest_chunks();
  if (chunks.empty()) return {};
  for (int dim = 0; dim < chunks.size(); ++dim)
    chunks[dim] = std::clamp<int64_t>(source.shape[dim], 1, chunks[dim]);
  const int64_t each = chunks.numel() * item_size(source.dtype);
  if (each > kMaxKeptChunkBytes) return {};
  const Shape counts = merge(ChunkGrid{source.shape, chunks}.indices_in(whole(source.shape)).shape,
                             each, std::max(bytes, each));
  for (int dim = 0; dim < chunks.size(); ++dim)
    chunks[dim] = std::clamp<int64_t>(source.shape[dim], 1, chunks[dim] * counts[dim]);
  return chunks;
}

// Returns how many elements of a box of `extents` lie together in a row-major array of `shape`.
int64_t run_length_in(const Shape& shape, const Shape& extents) {
  int64_t length = 1;
  for (int dim = shape.size() - 1; dim >= 0; --dim) {
    length *= extents[dim];
    if (extents[dim] != shape[dim]) break;
  }
  return length;
}

// Each run of a block costs a system call. So blocks follow the source's chunks only if they can be
// made wide enough for long runs.
Shape blocks_for_npy(const StoredEntry& source) {
  constexpr int64_t kUsualBytes = 32 << 20;
  constexpr int64_t kLeastRunBytes = 256;
  const int64_t item = item_size(source.dtype);
  for (const int64_t bytes : {kUsualBytes, kMaxKeptChunkBytes}) {
    const Shape blocks = chunks_following(source, contiguous_chunks, bytes);
    if (!blocks.empty() && run_length_in(source.shape, blocks) * item >= kLeastRunBytes)
      return blocks;
  }
  return contiguous_chunks(source.shape, item, kChunkBytes);
}

// Writes the elements of `box` into a row-major array of `shape` that starts at `start`.
void write_box(const FileDescriptor& file, int64_t start, const Shape& shape, const Box& box,
               const Region& compact) {
  const int64_t run = run_length_in(shape, box.shape);
  const int64_t item = item_size(compact.dtype);
  for (int64_t first = 0; first < box.shape.numel(); first += run) {
    const std::byte* data = compact.data + first * item;
    write_or_fail(file, start + item * ravel_index(whole(shape), unravel_index(box, first)),
                  {data, data + run * item});
  }
}

std::span<const std::byte> bytes_of(const Tensor& compact) {
  const Region region = compact.region();
  return {region.data, region.data + region.bytes()};
}

}  // namespace

Format format_for(const std::string& path) {
  const std::filesystem::path name = path.substr(0, path.find_last_not_of('/') + 1);
  if (name.extension() == ".npy") return Format::kNpy;
  if (name.extension() != ".zarr") {
    refresh_path(path);
    if (name.empty() || !std::filesystem::exists(name.parent_path() / "zarr.json"))
      fail_argument("has no ending that can be written; use .zarr or .npy");
  }
  require_part("would be Zarr", OptionalPart::kZarr);
  return Format::kZarr;
}

ArrayWriter::ArrayWriter(Format format, std::string key, StoredEntry entry,
                         const WriteOptions& options)
    : format_(format),
      key_(std::move(key)),
      stored_dtype_(entry.dtype == DType::kBFloat16 ? DType::kFloat32 : entry.dtype),
      zstd_level_(options.zstd_level),
      grid_{entry.shape, options.chunks} {
  const int64_t item = item_size(stored_dtype_);
  if (format == Format::kNpy) {
    if (entry.dtype != stored_dtype_)
      fail_argument("would not open, since NumPy has no bfloat16; save float32, or Zarr");
    if (!options.chunks.empty())
      fail_argument("has no chunks, since it is a .npy file; leave them out");
    grid_.chunks = blocks_for_npy(entry);
    metadata_ = encode_npy_header(entry.dtype, entry.shape);
    return;
  }
  if (zstd_level_ < 0 || zstd_level_ > kMaxZstdLevel)
    fail_argument("cannot have the zstd level %d; give 0 to %d", zstd_level_, kMaxZstdLevel);
  if (grid_.chunks.empty()) grid_.chunks = chunks_following(entry, even_chunks, kChunkBytes);
  if (grid_.chunks.empty()) grid_.chunks = even_chunks(entry.shape, item, kChunkBytes);
  auto bytes = static_cast<double>(item);
  for (const int64_t extent : grid_.chunks)
    bytes *= static_cast<double>(std::max<int64_t>(extent, 0));
  if (grid_.chunks.size() != entry.shape.size() || bytes == 0 || bytes > kMaxChunkBytes) {
    fail_argument(
        "cannot have the chunks %s for the shape %s; give a positive extent for each dimension, "
        "and under 2 GiB in all",
        to_string(grid_.chunks), to_string(entry.shape));
  }
  entry.chunks = grid_.chunks;
  metadata_ = format_zarr3(entry, zstd_level_);
}

void ArrayWriter::create(const Folder& folder) const {
  if (format_ == Format::kZarr) return folder.write(joined_key(key_, "zarr.json"), metadata_);
  // An NFS client takes a page beyond the file's end to be zeros, and writes all of that page over
  // what another host has put there. So the file has its full size before other ranks open it.
  folder.write(key_, metadata_, grid_.shape.numel() * item_size(stored_dtype_));
}

uint64_t ArrayWriter::write(const Folder& folder, const std::vector<Chunk>& chunks) const {
  const int64_t item = item_size(stored_dtype_);
  if (format_ == Format::kNpy) {
    const FileDescriptor file = folder.open_to_write(key_);
    for (const Chunk& chunk : chunks)
      write_box(file, std::ssize(metadata_), grid_.shape, grid_.box_at(chunk.chunk_index),
                chunk.values.region());
    sync_or_fail(file);
    return 0;
  }
  std::atomic<uint64_t> digest = 0;
  for_each_on_threads(std::ssize(chunks), 2 * item * grid_.chunks.numel(), [&](int64_t number) {
    const auto& [chunk_index, values] = chunks[number];
    Tensor full = values;
    if (values.shape() != grid_.chunks || values.dtype() != stored_dtype_) {
      full = Tensor::zeros(grid_.chunks, stored_dtype_);
      cast(full.slice(whole(values.shape())).region(), values.region());
    }
    const auto packed = packed_chunk(bytes_of(full), zstd_level_);
    folder.write(joined_key(key_, written_chunk_key(chunk_index)), packed);
    digest += digest_of_chunk(MemoryBytes(packed),
                              ravel_index(grid_.indices_in(whole(grid_.shape)), chunk_index));
  });
  return digest;
}

}  // namespace shardtensor::internal
