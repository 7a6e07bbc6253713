#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_ZARR

#include "shardtensor/io/formats/zarr_chunks.h"

#include <algorithm>

#include "shardtensor/base/memory/buffer.h"
#include "shardtensor/base/strided/copy.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/chunks.h"
#include "shardtensor/io/formats/codecs.h"
#include "shardtensor/tensor/npy_header.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {
namespace {

// Sizes are cut off here, which the compressors' 32-bit counts still hold.
constexpr int64_t kMaxCodedChunkBytes = kMaxChunkBytes + (int64_t{1} << 30);

int64_t dense_bytes(const ChunkCoding& coding) {
  return coding.texts != nullptr ? coding.texts->layout().most_bytes(coding.shape.numel())
                                 : coding.shape.numel() * item_size(coding.fill.dtype());
}

// Returns sizes that a correct chunk does not exceed, before each codec and after the last.
std::vector<int64_t> stage_sizes(const ChunkCoding& coding) {
  int64_t first = dense_bytes(coding);
  if (coding.inner != nullptr) {
    const int64_t elements = std::min(coding.widest_bytes(), kMaxChunkBytes);
    first = elements + elements / 4 + 16 * dense_bytes(*coding.index) + (64 << 10);
  }
  std::vector<int64_t> sizes = {std::min(first, kMaxCodedChunkBytes)};
  for (const ZarrCodec& codec : coding.codecs)
    sizes.push_back(std::min(codec.encoded_bytes(sizes.back()), kMaxCodedChunkBytes));
  return sizes;
}

void check_length(const ChunkCoding& coding, int64_t length) {
  if (length != dense_bytes(coding))
    fail_io("has %d bytes where %d belong; write or copy it again", length, dense_bytes(coding));
}

void read_shard(const ChunkCoding& coding, const ByteSource& stored, const Box& box,
                const Region& to) {
  const ChunkCoding& index = *coding.index;
  const int64_t index_bytes = dense_bytes(index) + 4 * std::ssize(index.codecs);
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
  const std::vector<int64_t> sizes = stage_sizes(coding);
  if (stored.size() > std::min(sizes.back() + (64 << 10), kMaxCodedChunkBytes))
    fail_expansion(sizes.front());
  Buffer buffer(stored.size());
  std::span<std::byte> bytes(buffer.data(), stored.size());
  stored.read(0, bytes);
  const bool can_decode_in_place = coding.inner == nullptr && coding.texts == nullptr &&
                                   box.shape == coding.shape && to.is_compact();
  for (auto stage = std::ssize(coding.codecs) - 1; stage >= 0; --stage) {
    const ZarrCodec& codec = coding.codecs[stage];
    if (codec.is_checksum()) {
      bytes = codec.checked_content(bytes);
    } else if (stage == 0 && can_decode_in_place) {
      bytes = codec.decode(bytes, {to.data, to.data + to.bytes()});
    } else {
      Buffer next(sizes[stage]);
      bytes = codec.decode(bytes, {next.data(), next.data() + sizes[stage]});
      buffer = std::move(next);
    }
  }
  if (coding.inner != nullptr) return read_shard(coding, MemoryBytes(bytes), box, to);
  if (coding.texts != nullptr)
    return coding.texts->add(bytes, coding.shape, coding.is_byte_swapped, box, to);
  check_length(coding, std::ssize(bytes));
  normalize_elements(bytes, to.dtype, coding.is_byte_swapped);
  if (bytes.data() != to.data)
    copy(to, compact_region(bytes.data(), to.dtype, coding.shape).subregion(box));
}

// The length of variable texts is not known beforehand, so a large chunk need not be damaged.
void read_variable_texts(const ChunkCoding& coding, const ByteSource& stored, const Box& box,
                         const Region& to) {
  try {
    read_coded(coding, stored, box, to);
  } catch (const Error& error) {
    if (!is_expansion(error)) throw;
    coding.texts->set_over_limits();
  }
}

}  // namespace

void ChunkCoding::read(const ByteSource& stored, const Box& box, const Region& to) const {
  const Box transposed = permuted(box, order);
  const Region target = permuted(to, order);
  if (inner != nullptr && codecs.empty()) return read_shard(*this, stored, transposed, target);
  if (texts != nullptr && texts->layout().kind == TextLayout::Kind::kVariable)
    return read_variable_texts(*this, stored, transposed, target);
  if (texts != nullptr || !codecs.empty()) return read_coded(*this, stored, transposed, target);
  check_length(*this, stored.size());
  read_dense(stored, shape, is_byte_swapped, transposed, target);
}

int64_t ChunkCoding::working_bytes() const {
  return inner != nullptr && codecs.empty() ? inner->working_bytes()
                                            : 2 * std::min(widest_bytes(), kMaxChunkBytes);
}

int64_t ChunkCoding::widest_bytes() const {
  int64_t bytes = std::min(dense_bytes(*this), kMaxCodedChunkBytes);
  if (inner != nullptr && texts == nullptr)
    bytes = shape.numel() / inner_shape.numel() * inner->widest_bytes();
  int64_t widest = bytes = std::min(bytes, kMaxCodedChunkBytes);
  for (const ZarrCodec& codec : codecs) {
    if (codec.is_filter()) bytes = std::min(codec.encoded_bytes(bytes), kMaxCodedChunkBytes);
    widest = std::max(widest, bytes);
  }
  return widest;
}

}  // namespace shardtensor::internal

#endif
