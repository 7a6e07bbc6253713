#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardtensor/io/arrays.h"
#include "shardtensor/io/folder.h"

namespace shardtensor::internal {

/// An array of texts, such as the names of stations. It cannot be a tensor, but `convert` copies
/// it.
struct TextArray {
  /// This gives the shape, the attributes and the names of dimensions.
  StoredEntry entry;
  /// The texts are UTF-8, in row-major order.
  std::vector<std::string> texts;
};

/// An array of texts is read whole, so it may have at most this many bytes, and as many elements.
inline constexpr int64_t kMaxTextBytes = 16 << 20;

/// An open array or group, of any format. It keeps its file open, and several threads may use it.
class StoreNode {
 public:
  virtual ~StoreNode() = default;

  /// Describes this array or group. The entry's name is empty.
  const StoredEntry& entry() const { return entry_; }

  /// Reads `box` of an array into `to`. The box has to lie within the array, and `to` on the CPU.
  virtual void read(const Box& box, const Region& to) const;

  /// Returns whether one checksum covers the whole array, so that reading a part does not compare
  /// it.
  virtual bool has_overall_checksum() const { return false; }
  /// Does one of `parts` shares of the work of comparing the overall checksum. The exclusive or of
  /// all shares' results is 0 if the array is intact. It may also throw if the array is damaged.
  virtual uint32_t checksum_term(int /*part*/, int /*parts*/) const { return 0; }
  /// Compares the overall checksum with no help from other ranks.
  void verify() const;

  /// Returns the dtype that a numeric attribute has in the file. JSON's numbers count as float64.
  virtual DType attribute_dtype(const std::string& /*name*/) const { return DType::kFloat64; }

  /// Returns the sorted names of a group's members.
  virtual std::vector<std::string> members() const { return {}; }
  /// Opens a member of a group, or returns null if there is none of that name.
  virtual std::unique_ptr<StoreNode> open(const std::string& name) const;
  /// Reads a member of a group that holds texts, or returns nothing if it holds anything else.
  virtual std::optional<TextArray> read_texts(const std::string& /*name*/) const { return {}; }

 protected:
  StoredEntry entry_;
};

[[noreturn]] void fail_overall_checksum();

/// Opens a file, or the `member` within it. A member's name may have slashes.
std::unique_ptr<StoreNode> open_stored(const std::string& path, const std::string& member = {});

/// Returns whether an error of `open` says that the member is sound, but is of a kind that no
/// tensor is, such as texts or records. Any other error may mean damage.
bool cannot_be_tensor(std::string_view problem);

/// Reads a member at any depth that holds texts, or returns nothing if it holds anything else.
std::optional<TextArray> read_texts_below(const StoreNode& group, const std::string& member);

/// Describes one member of a group, as `entries_of` does.
StoredEntry entry_of_member(const StoreNode& group, const std::string& name);
/// Describes `stored` and everything below it. A member that cannot be opened has a `problem`.
std::vector<StoredEntry> entries_of(const StoreNode& stored);

/// Returns whether an array lies along one dimension that has its name. xarray takes such an array
/// for a coordinate without being told.
bool is_dimension_coordinate(const StoredEntry& entry);
/// Returns the names of the arrays among the entries of a group, but for texts and coordinates.
std::vector<std::string> names_of_data_arrays(const std::vector<StoredEntry>& entries);
/// Returns `stored` if it is an array, or else the only array below it, not counting texts and
/// coordinates. It throws if there is not exactly one.
std::unique_ptr<StoreNode> only_array(std::unique_ptr<StoreNode> stored);

/// Returns the name of that array among the entries of a group.
std::string name_of_only_array(const std::vector<StoredEntry>& entries);

/// Opens a member at any depth. If it is missing, this throws, or with `may_be_missing` returns
/// null.
std::unique_ptr<StoreNode> open_below(const StoreNode& stored, const std::string& member,
                                      bool may_be_missing = false);

/// Throws the `problem` of an entry that `entries_of(group)` has listed, with that error's own
/// code. The message calls the member `name`.
[[noreturn]] void fail_member(const StoreNode& group, const StoredEntry& entry,
                              const std::string& name);

// Each of the remaining functions opens one format. Where a build leaves a format out,
// formats/left_out.cc defines its function instead, which throws an error that names the option.
std::unique_ptr<StoreNode> open_npy(std::unique_ptr<ByteSource> bytes);
/// Opens a .npz file or a zipped Zarr store.
std::unique_ptr<StoreNode> open_zip(const std::string& path);
std::unique_ptr<StoreNode> open_hdf5(const std::string& path);
/// Opens a NetCDF file of the classic, 64-bit offset or CDF-5 format. NetCDF-4 files are HDF5.
std::unique_ptr<StoreNode> open_classic_netcdf(const std::string& path);
std::unique_ptr<StoreNode> open_safetensors(std::unique_ptr<ByteSource> bytes);
/// Opens the JSON file that says which of several safetensors files holds each tensor.
std::unique_ptr<StoreNode> open_safetensors_index(const std::string& path);
/// Opens one of TensorDict's memory-mapped folders, or returns null if `key` has no meta.json.
std::unique_ptr<StoreNode> open_memmaps(const std::shared_ptr<const Folder>& folder,
                                        const std::string& key);
/// Opens a Zarr array or group, or returns null if `key` has no Zarr metadata. A missing chunk is
/// an error if `needs_all_chunks` is true, or if this library wrote the array.
std::unique_ptr<StoreNode> open_zarr(const std::shared_ptr<const FileTree>& files,
                                     const std::string& key, bool needs_all_chunks = false);

}  // namespace shardtensor::internal
