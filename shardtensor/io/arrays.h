#pragma once

// Zarr, NumPy and HDF5 arrays, on a file system that all ranks share. No rank holds a whole array,
// and a failure on any rank throws on all.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "shardtensor/core/shard_tensor.h"

namespace shardtensor {

struct ReadOptions {
  /// The array within a group or an archive, as in "fields/u". It can be left out if there is only
  /// one.
  std::string member = {};
  Cuts cuts = {};
  /// The part to read, instead of all.
  std::optional<Box> box = {};
  /// Whether to give the elements as they are stored, and not decoded.
  bool raw = false;
};

/// Each rank reads the bytes or chunks of its own part. The format is found from the content.
/// The attributes scale_factor, add_offset, _Unsigned, _FillValue and missing_value are applied as
/// xarray applies them, so packed integers become floating-point values, and missing values NaN.
/// Collective over the world, or for a sub-mesh over its members.
ShardTensor load(const std::string& path, const DeviceMesh& mesh, std::vector<Placement> placements,
                 const ReadOptions& options = {});

/// For Zarr only.
struct WriteOptions {
  /// By default they have up to 2 MiB, and nearly equal sides.
  Shape chunks = {};
  /// From 1 to 22, or 0 for no compression.
  int zstd_level = 1;
};

/// Writes a ".npy" file or a Zarr v3 array, whose name ends in ".zarr" or whose folder is a Zarr
/// group. It appears whole or not at all, and replaces only another array. Collective, as `load`
/// is.
void save(const std::string& path, const ShardTensor& tensor, const WriteOptions& options = {});

/// An array or a group.
struct StoredEntry {
  /// Empty for the file itself.
  std::string name;
  bool is_array = false;
  /// As in "Zarr v3, bytes, zstd".
  std::string format = {};
  /// A JSON object.
  std::string attributes = "{}";
  Shape shape = {};
  /// This is the stored dtype. `load` may decode it to another.
  DType dtype = DType::kFloat64;
  /// Empty unless it has such.
  Shape chunks = {};
  /// Why it cannot be read, if so.
  std::string problem = {};
  /// Of a Zarr array that has them. A dimension with no name has an empty one.
  std::optional<Scalar> fill_value = {};
  std::vector<std::string> dimension_names = {};
};

/// All that a file holds, each group before its members. Local.
std::vector<StoredEntry> inspect(const std::string& path);

struct ConvertOptions {
  /// An array or a group within the source.
  std::string member = {};
  Shape chunks = {};
  int zstd_level = 1;
  /// Called as this rank gets through its blocks.
  std::function<void(int64_t done, int64_t total)> progress = {};
  /// Whether a ".npy" file gets the elements as they are stored. Zarr always does.
  bool raw = false;
};

/// Copies an array to what `save` writes, a block at a time on each rank. A group of several arrays
/// becomes a new Zarr group. Zarr gets the stored elements with their attributes, fill values and
/// names of dimensions, and a ".npy" file the values that `load` gives. Collective.
void convert(const World& world, const std::string& source, const std::string& target,
             const ConvertOptions& options = {});

}  // namespace shardtensor
