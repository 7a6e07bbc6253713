#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_HDF5

#include "shardtensor/io/formats/hdf5_selection.h"

#include <algorithm>
#include <array>

#include "shardtensor/base/memory/buffer.h"
#include "shardtensor/base/strided/cast.h"
#include "shardtensor/base/strided/copy.h"
#include "shardtensor/io/errors.h"

namespace shardtensor::internal {

int64_t Hdf5Selection::Blocks::count_below(int64_t index) const {
  const int64_t distance = std::max<int64_t>(index - start, 0);
  return std::min(length(), distance / stride * block + std::min(distance % stride, block));
}

Hdf5Selection::Hdf5Selection(const Shape& shape) {
  for (const int64_t extent : shape) {
    const int64_t block = std::max<int64_t>(extent, 1);
    dims_.push_back({.start = 0, .stride = block, .count = extent / block, .block = block});
  }
}

Hdf5Selection Hdf5Selection::of_hyperslab(hid_t space) {
  const int ndim = hdf5_checked(H5Sget_simple_extent_ndims(space));
  if (ndim > kMaxDims || H5Sget_select_type(space) != H5S_SEL_HYPERSLABS ||
      H5Sis_regular_hyperslab(space) <= 0)
    fail_io("is virtual, and maps an irregular selection; map each block by itself");
  std::array<hsize_t, kMaxDims> start = {};
  std::array<hsize_t, kMaxDims> stride = {};
  std::array<hsize_t, kMaxDims> count = {};
  std::array<hsize_t, kMaxDims> block = {};
  hdf5_checked(
      H5Sget_regular_hyperslab(space, start.data(), stride.data(), count.data(), block.data()));
  Hdf5Selection selection(Shape{});
  for (int dim = 0; dim < ndim; ++dim) {
    constexpr hsize_t kMaxIndex = hsize_t{1} << 61;
    if (count[dim] == H5S_UNLIMITED || block[dim] == H5S_UNLIMITED)
      fail_io(
          "is virtual, and has a mapping of unlimited length; give each mapping a fixed length");
    if (count[dim] == 1) stride[dim] = block[dim];
    if (block[dim] == 0 || stride[dim] < block[dim] || start[dim] > kMaxIndex || count[dim] == 0 ||
        count[dim] > kMaxIndex / stride[dim])
      fail_io("is virtual, and has an impossible mapping; write it again");
    Blocks blocks = {.start = static_cast<int64_t>(start[dim]),
                     .stride = static_cast<int64_t>(stride[dim]),
                     .count = static_cast<int64_t>(count[dim]),
                     .block = static_cast<int64_t>(block[dim])};
    // Blocks that touch are one block.
    if (blocks.stride == blocks.block) blocks = {blocks.start, blocks.length(), 1, blocks.length()};
    selection.dims_.push_back(blocks);
  }
  return selection;
}

Shape Hdf5Selection::shape() const {
  Shape lengths;
  for (const Blocks& blocks : dims_) lengths.push_back(blocks.length());
  return lengths;
}

bool Hdf5Selection::fits_in(const Shape& array) const {
  return array.size() == std::ssize(dims_) && part_within(whole(array)).shape == shape();
}

Box Hdf5Selection::part_within(const Box& box) const {
  Box part;
  for (int dim = 0; dim < box.shape.size(); ++dim) {
    part.offset.push_back(dims_[dim].count_below(box.offset[dim]));
    part.shape.push_back(dims_[dim].count_below(box.offset[dim] + box.shape[dim]) -
                         part.offset[dim]);
  }
  return part;
}

void Hdf5Selection::scatter(const Box& part, const Box& box, const Region& to,
                            BoxReader read) const {
  for_each_even_piece(part, 0, [&](const Box& piece) {
    read(piece, picked_from(to.subregion(relative_to(span_of(piece), box.offset)), piece));
  });
}

void Hdf5Selection::gather(const Box& part, const Region& to, DType stored, BoxReader read) const {
  for_each_even_piece(part, 0, [&](const Box& piece) {
    const Box span = span_of(piece);
    const Region into = to.subregion(relative_to(piece, part.offset));
    if (span.shape == piece.shape && stored == to.dtype) return read(span, into);
    const int64_t bytes = span.shape.numel() * item_size(stored);
    if (bytes > kMaxStagedReadBytes) {
      return read_in_halves(piece, into, [&](const Box& half, const Region& target) {
        gather(half, target, stored, read);
      });
    }
    const Buffer staging(bytes);
    const Region spanned = compact_region(staging.data(), stored, span.shape);
    read(span, spanned);
    const Region picked = picked_from(spanned, piece);
    stored == to.dtype ? copy(into, picked) : cast(into, picked);
  });
}

void Hdf5Selection::for_each_even_piece(Box part, int dim,
                                        absl::FunctionRef<void(const Box&)> fn) const {
  if (dim == part.shape.size()) return fn(part);
  const int64_t block = dims_[dim].block;
  if (block == 1) return for_each_even_piece(part, dim + 1, fn);
  for (const int64_t end = part.offset[dim] + part.shape[dim]; part.offset[dim] < end;
       part.offset[dim] += part.shape[dim]) {
    part.shape[dim] = std::min(end - part.offset[dim], block - part.offset[dim] % block);
    for_each_even_piece(part, dim + 1, fn);
  }
}

Box Hdf5Selection::span_of(const Box& piece) const {
  Box span = piece;
  for (int dim = 0; dim < piece.shape.size(); ++dim) {
    span.offset[dim] = dims_[dim].index_of(piece.offset[dim]);
    span.shape[dim] =
        dims_[dim].index_of(piece.offset[dim] + piece.shape[dim] - 1) + 1 - span.offset[dim];
  }
  return span;
}

Region Hdf5Selection::picked_from(Region span, const Box& piece) const {
  span.shape = piece.shape;
  for (int dim = 0; dim < piece.shape.size(); ++dim) {
    if (dims_[dim].block == 1 && piece.shape[dim] > 1) span.strides[dim] *= dims_[dim].stride;
  }
  return span;
}

}  // namespace shardtensor::internal

#endif
