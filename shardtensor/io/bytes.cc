#include "shardtensor/io/bytes.h"

#include <algorithm>
#include <numeric>

#include "shardtensor/base/memory/buffer.h"
#include "shardtensor/base/strided/copy.h"
#include "shardtensor/tensor/npy_header.h"

namespace shardtensor::internal {
namespace {

constexpr int64_t kMaxGapBytes = 4096;
constexpr int64_t kMaxStagingBytes = 1 << 20;

struct DenseReader {
  // Halves the box until each part can be fetched with one read.
  void read(const Box& box, const Region& to) const {
    int64_t offset = 0;
    int64_t span = item_size(to.dtype);
    int64_t widest_gap = 0;
    int outermost = 0;
    for (int dim = box.shape.size() - 1; dim >= 0; --dim) {
      offset += box.offset[dim] * strides[dim];
      if (box.shape[dim] == 1) continue;
      widest_gap = std::max(widest_gap, strides[dim] - span);
      span += (box.shape[dim] - 1) * strides[dim];
      outermost = dim;
    }
    if (widest_gap == 0 && to.is_compact())
      return read_run(offset, {to.data, to.data + span}, to.dtype);
    if (widest_gap <= kMaxGapBytes && span <= kMaxStagingBytes) {
      const Buffer staging(span);
      read_run(offset, {staging.data(), staging.data() + span}, to.dtype);
      return copy(to, {staging.data(), to.dtype, box.shape, strides});
    }
    for (const int half : {0, 1}) {
      const Box part = part_of(box, outermost, 2, half);
      read(part, to.subregion(relative_to(part, box.offset)));
    }
  }

  void read_run(int64_t offset, std::span<std::byte> into, DType dtype) const {
    bytes.read(offset, into);
    normalize_elements(into, dtype, is_byte_swapped);
  }

  const ByteSource& bytes;
  Shape strides;
  bool is_byte_swapped;
};

}  // namespace

void MemoryBytes::read(int64_t offset, std::span<std::byte> into) const {
  std::ranges::copy(bytes_.subspan(offset, into.size()), into.begin());
}

void read_dense(const ByteSource& bytes, const Shape& shape, bool is_byte_swapped, const Box& box,
                const Region& to) {
  if (!box.empty())
    DenseReader{bytes, compact_region(nullptr, to.dtype, shape).strides, is_byte_swapped}.read(box,
                                                                                               to);
}

Shape permuted(const Shape& shape, const std::vector<int>& order) {
  Shape result;
  for (const int dim : order) result.push_back(shape[dim]);
  return result;
}

Box permuted(const Box& box, const std::vector<int>& order) {
  return {permuted(box.offset, order), permuted(box.shape, order)};
}

Region permuted(Region region, const std::vector<int>& order) {
  region.shape = permuted(region.shape, order);
  region.strides = permuted(region.strides, order);
  return region;
}

std::vector<int> reversed_order(int ndim) {
  std::vector<int> order(ndim);
  std::iota(order.rbegin(), order.rend(), 0);
  return order;
}

}  // namespace shardtensor::internal
