#pragma once

#include "shardtensor/io/formats/hdf5_library.h"

namespace shardtensor::internal {

/// The filters that a dataset's chunks have passed through. We undo the common ones ourselves. That
/// needs no plug-ins, runs on several threads, and unlike HDF5 trusts no length in a chunk.
class Hdf5Filters {
 public:
  /// Reads the filters from a dataset's creation properties, and throws if neither we nor HDF5 can
  /// undo them. The caller holds an `Hdf5Lock`.
  explicit Hdf5Filters(hid_t properties);

  bool empty() const { return filters_.empty(); }
  /// Returns whether `decode` may be called. Otherwise HDF5 has to read the chunks.
  bool are_ours() const { return are_ours_; }

  /// These buffers hold a chunk as it is decoded.
  struct Buffers {
    /// This starts with the stored bytes.
    std::span<std::byte> first;
    std::span<std::byte> second;
    /// If this is not empty, the last step may write the elements straight to it.
    std::span<std::byte> target;
  };

  /// Undoes the filters whose bits are not set in `skipped`. The result lies in one of the buffers.
  std::span<std::byte> decode(Buffers buffers, size_t stored_bytes, uint32_t skipped) const;

 private:
  struct Filter {
    H5Z_filter_t id;
    /// For shuffle, this is the size of an element.
    unsigned first_parameter;
  };

  std::vector<Filter> filters_;
  bool are_ours_ = false;
};

}  // namespace shardtensor::internal
