#include "shardtensor/io/formats/zarr_chunks.h"

#include <algorithm>

#include "shardtensor/base/memory/buffer.h"
#include "shardtensor/base/strided/copy.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/chunks.h"
#include "shardtensor/tensor/npy_header.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {
namespace {

int64_t dense_bytes(const ChunkCoding& coding) {
  return coding.shape.numel() * item_size(coding.fill.dtype());
}

// Returns a size that no correctly encoded chunk exceeds, at any stage of its codecs.
int64_t most_bytes(const ChunkCoding& coding) {
  const int64_t dense = std::min(dense_bytes(coding), kMaxChunkBytes);
  const int64_t overhead = coding.index != nullptr ? 16 * dense_bytes(*coding.index) : 0;
  return std::min(dense + dense / 4 + overhead + (64 << 10), kMaxChunkBytes + (int64_t{1} << 30));
}

void check_length(const ChunkCoding& coding, int64_t length) {
  if (length != dense_bytes(coding))
    fail_io("has %d bytes where %d belong; write or copy it again", length, dense_bytes(coding));
}

void read_shard(const ChunkCoding& coding, const ByteSource& stored, const Box& box,
                const Region& to) {
  const ChunkCoding& index = *coding.index;
  const int64_t index_bytes = dense_bytes(index) + 4 * std::ssize(index.byte_codecs);
  if (stored.size() < index_bytes) fail_truncated("its index", index_bytes, stored.size());
  const ChunkGrid grid = {coding.shape, coding.inner_shape};
  const Box chunk_indices = grid.indices_in(box);
  const Box wanted = {with_dim(chunk_indices.offset, box.shape.size(), 0),
                      with_dim(chunk_indices.shape, box.shape.size(), 2)};
  std::vector<uint64_t> ranges(wanted.shape.numel());
  with_error_subject("has an index that", [&] {
    index.read(
        ByteRange(stored, coding.is_index_first ? 0 : stored.size() - index_bytes, index_bytes),
        wanted, compact_region(ranges.data(), DType::kUInt64, wanted.shape));
  });
  for (int64_t number = 0; number < chunk_indices.shape.numel(); ++number) {
    const Box chunk = grid.box_at(unravel_index(chunk_indices, number));
    const Box part = intersect(chunk, box);
    const Region target = to.subregion(relative_to(part, box.offset));
    const uint64_t offset = ranges[2 * number];
    const uint64_t length = ranges[2 * number + 1];
    const auto size = static_cast<uint64_t>(stored.size());
    if (offset == UINT64_MAX && length == UINT64_MAX) {
      fill(target, coding.fill);
    } else if (offset <= size && length <= size - offset) {
      coding.inner->read(
          ByteRange(stored, static_cast<int64_t>(offset), static_cast<int64_t>(length)),
          relative_to(part, chunk.offset), target);
    } else {
      fail_io("has an index that points beyond its %d bytes; write or copy it again", size);
    }
  }
}

void read_coded(const ChunkCoding& coding, const ByteSource& stored, const Box& box,
                const Region& to) {
  const int64_t most = most_bytes(coding);
  if (stored.size() > most)
    fail_io("has %d bytes, for only %d of elements; write it again", stored.size(),
            dense_bytes(coding));
  Buffer buffer(stored.size());
  std::span<std::byte> bytes(buffer.data(), stored.size());
  stored.read(0, bytes);
  const bool is_dense = coding.inner == nullptr;
  for (auto stage = std::ssize(coding.byte_codecs) - 1; stage >= 0; --stage) {
    const ByteCodec codec = coding.byte_codecs[stage];
    if (codec == ByteCodec::kCrc32c) {
      bytes = without_checksum(bytes);
    } else if (stage == 0 && is_dense && box.shape == coding.shape && to.is_compact()) {
      bytes = decompress(codec, bytes, {to.data, to.data + to.bytes()});
    } else {
      const int64_t capacity = stage == 0 && is_dense ? dense_bytes(coding) : most;
      Buffer next(capacity);
      bytes = decompress(codec, bytes, {next.data(), next.data() + capacity});
      buffer = std::move(next);
    }
  }
  if (!is_dense) return read_shard(coding, MemoryBytes(bytes), box, to);
  check_length(coding, std::ssize(bytes));
  normalize_elements(bytes, to.dtype, coding.is_byte_swapped);
  if (bytes.data() != to.data)
    copy(to, compact_region(bytes.data(), to.dtype, coding.shape).subregion(box));
}

}  // namespace

void ChunkCoding::read(const ByteSource& stored, const Box& box, const Region& to) const {
  const Box transposed = permuted(box, order);
  const Region target = permuted(to, order);
  if (!byte_codecs.empty()) return read_coded(*this, stored, transposed, target);
  if (inner != nullptr) return read_shard(*this, stored, transposed, target);
  check_length(*this, stored.size());
  read_dense(stored, shape, is_byte_swapped, transposed, target);
}

int64_t ChunkCoding::working_bytes() const {
  return inner != nullptr && byte_codecs.empty() ? inner->working_bytes()
                                                 : 2 * std::min(dense_bytes(*this), kMaxChunkBytes);
}

}  // namespace shardtensor::internal
