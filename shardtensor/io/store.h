#pragma once

#include <memory>
#include <string>
#include <vector>

#include "shardtensor/io/arrays.h"
#include "shardtensor/io/folder.h"

namespace shardtensor::internal {

/// An open array or group, of any format. It keeps its file open, and several threads may use it.
class Stored {
 public:
  virtual ~Stored() = default;

  /// With no name.
  const StoredEntry& entry() const { return entry_; }

  /// Of an array. `box` lies within it, and `to` is on the CPU.
  virtual void read(const Box& box, const Region& to) const;

  /// Whether one checksum covers all of the array, so that reading a part does not compare it.
  virtual bool has_overall_checksum() const { return false; }
  /// Does one of `parts` shares of the work of comparing that checksum. The exclusive or of all
  /// shares' terms is 0 if the array is sound. It may also throw if the array is not.
  virtual uint32_t checksum_term(int /*part*/, int /*parts*/) const { return 0; }
  /// Compares that checksum with no help from other ranks.
  void verify() const;

  /// The dtype that a numeric attribute has in the file. JSON's numbers count as float64.
  virtual DType attribute_dtype(const std::string& /*name*/) const { return DType::kFloat64; }

  /// Of a group, sorted.
  virtual std::vector<std::string> members() const { return {}; }
  /// Null if there is none such.
  virtual std::unique_ptr<Stored> open(const std::string& name) const;

 protected:
  StoredEntry entry_;
};

[[noreturn]] void fail_overall_checksum();

/// A file, or the `member` within it, which may have slashes.
std::unique_ptr<Stored> open_stored(const std::string& path, const std::string& member = {});

/// `stored` and all below it. A member that cannot be opened has a `problem`.
std::vector<StoredEntry> entries_of(const Stored& stored);

/// `stored` if it is an array, or else the only array below it.
std::unique_ptr<Stored> only_array(std::unique_ptr<Stored> stored);

std::unique_ptr<Stored> open_below(const Stored& stored, const std::string& member,
                                   bool may_be_missing = false);

// The formats.
std::unique_ptr<Stored> open_npy(std::unique_ptr<Bytes> bytes);
std::unique_ptr<Stored> open_npz(const std::string& path);
std::unique_ptr<Stored> open_hdf5(const std::string& path);
/// TensorDict's memory-mapped folders. Null if `key` has no meta.json.
std::unique_ptr<Stored> open_memmaps(const std::shared_ptr<const Folder>& folder,
                                     const std::string& key);
/// Null if `key` has no Zarr metadata. A missing chunk is an error if `needs_all_chunks`, or if
/// this library wrote the array.
std::unique_ptr<Stored> open_zarr(const std::shared_ptr<const Folder>& folder,
                                  const std::string& key, bool needs_all_chunks = false);

}  // namespace shardtensor::internal
