#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_HDF5

#include "shardtensor/io/formats/hdf5_dataset.h"

#include <algorithm>

#include "shardtensor/base/memory/buffer.h"
#include "shardtensor/base/strided/copy.h"
#include "shardtensor/io/errors.h"
#include "shardtensor/io/formats/chunks.h"
#include "shardtensor/io/formats/hdf5_filters.h"
#include "shardtensor/io/formats/hdf5_metadata.h"
#include "shardtensor/io/formats/staged_read.h"
#include "shardtensor/io/formats/zarr_chunks.h"

namespace shardtensor::internal {
namespace {

class Hdf5Dataset final : public StoreNode {
 public:
  Hdf5Dataset(Hdf5Handle dataset, bool as_bytes)
      : dataset_(std::move(dataset)),
        type_(H5Dget_type(dataset_)),
        elements_(as_bytes ? NpyHeader{.dtype = DType::kUInt8} : hdf5_elements_of(type_)) {
    const Hdf5Handle properties(H5Dget_create_plist(dataset_));
    require_own_hdf5_storage(properties);
    entry_.is_array = true;
    entry_.dtype = elements_.dtype;
    entry_.shape = hdf5_shape_in(Hdf5Handle(H5Dget_space(dataset_)));
    stored_ndim_ = entry_.shape.size();
    const auto element_bytes = static_cast<int64_t>(H5Tget_size(type_));
    if (as_bytes) entry_.shape.push_back(element_bytes);
    check_shape("cannot be loaded", entry_.shape, item_size(entry_.dtype));
    if (H5Pget_layout(properties) != H5D_CHUNKED) {
      is_all_written_ = H5Dget_storage_size(dataset_) > 0;
      return;
    }
    std::vector<hsize_t> chunks(stored_ndim_);
    hdf5_checked(H5Pget_chunk(properties, stored_ndim_, chunks.data()));
    entry_.chunks = std::vector<int64_t>(chunks.begin(), chunks.end());
    if (as_bytes) entry_.chunks.push_back(element_bytes);
    check_shape("has absurd chunks", entry_.chunks, item_size(entry_.dtype));
    filters_.emplace(properties);
    if (chunk_bytes() == 0 || chunk_bytes() > kMaxChunkBytes)
      fail_io("has chunks of %s, which are empty or over 2 GiB; write others",
              to_string(entry_.chunks));
  }

  void read(const Box& box, const Region& to) const override {
    if (!filters_ || !filters_->are_ours()) return read_by_library(box, to);
    const ChunkGrid grid = {entry_.shape, entry_.chunks};
    const Box chunk_indices = grid.indices_in(box);
    if (chunk_indices.shape.numel() > kMaxChunksPerRead)
      fail_io("has over %d chunks for one rank; write larger ones", kMaxChunksPerRead);
    for_each_on_threads(chunk_indices.shape.numel(), 2 * chunk_bytes(), [&](int64_t number) {
      const Box chunk = grid.box_at(unravel_index(chunk_indices, number));
      const Box part = intersect(chunk, box);
      try {
        read_chunk(chunk.offset, part, to.subregion(relative_to(part, box.offset)));
      } catch (const Error&) {
        with_error_subject("has a chunk at " + to_string(chunk) + " that", [] { throw; });
      }
    });
  }

 private:
  int64_t chunk_bytes() const { return entry_.chunks.numel() * item_size(entry_.dtype); }

  void read_chunk(const Shape& origin, const Box& part, const Region& to) const {
    const int64_t bytes = chunk_bytes();
    const bool is_direct = to.bytes() == bytes && to.is_compact();
    const bool is_plain = filters_->empty();
    // HDF5 can read a part of a plain chunk, though with a system call for each row.
    if (is_plain && !is_direct && (to.bytes() <= bytes / 4 || bytes > kMaxStagedReadBytes))
      return read_by_library(part, to);
    const std::vector<hsize_t> offset(origin.begin(), origin.end());
    Hdf5Filters::Buffers buffers;
    if (is_direct) buffers.target = {to.data, to.data + bytes};
    // Between two filters a chunk can be somewhat longer than its elements. All buffers get the
    // same size, so that the pool reuses them.
    int64_t capacity = is_plain ? bytes : bytes + bytes / 64 + 1024;
    Buffer first;
    hsize_t size = 0;
    uint32_t skipped = 0;
    {
      const Hdf5Lock lock;
      size = raw_chunk_size(dataset_, offset.data());
      // Either the chunk was never written, or HDF5 will report what is wrong with it.
      if (size == 0) return read_by_library(part, to);
      if (std::cmp_greater(size, is_plain ? bytes : 2 * bytes + 1024))
        fail_io("has %d bytes, for only %d of elements; write it again", size, bytes);
      capacity = std::max(capacity, static_cast<int64_t>(size));
      if (!is_plain || !is_direct) first = Buffer(capacity);
      buffers.first = std::span(is_plain && is_direct ? to.data : first.data(), capacity);
      skipped = read_raw_chunk(dataset_, offset.data(), buffers.first.first(size));
    }
    const Buffer second = is_plain ? Buffer() : Buffer(capacity);
    if (!is_plain) buffers.second = std::span(second.data(), capacity);
    const std::span<std::byte> decoded = filters_->decode(buffers, size, skipped);
    if (std::ssize(decoded) != bytes)
      fail_io("has %d bytes where %d belong; write or copy it again", decoded.size(), bytes);
    normalize_elements(decoded, to.dtype, elements_.is_byte_swapped);
    if (decoded.data() == to.data) return;
    const Region chunk = compact_region(decoded.data(), to.dtype, entry_.chunks);
    copy(to, chunk.subregion(relative_to(part, origin)));
  }

  void read_by_library(const Box& box, const Region& to) const {
    read_through_compact(box, to, [&](const Box& part, const Region& compact) {
      // For elements that were never written, HDF5 may leave the memory as it finds it.
      if (!is_all_written_) std::fill_n(compact.data, compact.bytes(), std::byte());
      read_hyperslab(part, compact.data);
      normalize_elements({compact.data, compact.data + compact.bytes()}, to.dtype,
                         elements_.is_byte_swapped);
    });
  }

  void read_hyperslab(const Box& box, std::byte* into) const {
    const Hdf5Lock lock;
    const std::vector<hsize_t> offset(box.offset.begin(), box.offset.end());
    const std::vector<hsize_t> extents(box.shape.begin(), box.shape.end());
    const Hdf5Handle in_file(H5Dget_space(dataset_));
    const Hdf5Handle in_memory(stored_ndim_ == 0
                                   ? H5Screate(H5S_SCALAR)
                                   : H5Screate_simple(stored_ndim_, extents.data(), nullptr));
    if (stored_ndim_ > 0)
      hdf5_checked(H5Sselect_hyperslab(in_file, H5S_SELECT_SET, offset.data(), nullptr,
                                       extents.data(), nullptr));
    hdf5_checked(H5Dread(dataset_, type_, in_memory, in_file, H5P_DEFAULT, into));
  }

  Hdf5Handle dataset_;
  Hdf5Handle type_;
  NpyHeader elements_;
  int stored_ndim_ = 0;
  bool is_all_written_ = false;
  // Only a chunked dataset has this.
  std::optional<Hdf5Filters> filters_;
};

}  // namespace

void require_own_hdf5_storage(hid_t properties) {
  if (H5Pget_layout(properties) == H5D_VIRTUAL || H5Pget_external_count(properties) > 0)
    fail_io("keeps its elements under names that leave the file; copy them into it");
}

std::unique_ptr<StoreNode> open_hdf5_dataset(Hdf5Handle dataset, bool as_bytes) {
  return std::make_unique<Hdf5Dataset>(std::move(dataset), as_bytes);
}

}  // namespace shardtensor::internal

#endif
