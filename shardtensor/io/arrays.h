#pragma once

// These functions read and write Zarr, NumPy and HDF5 arrays on a file system that all ranks share.
// No rank holds a whole array, and a failure on any rank throws on every rank.

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/io/attribute_value.h"

namespace shardtensor {

struct ReadOptions {
  /// This names the array within a group or an archive, as in "fields/u". It can be left out if
  /// there is only one array, not counting texts and coordinates.
  std::string member = {};
  /// These say where the result's sharded dimensions are cut.
  Cuts cuts = {};
  /// If a box is given, only that part of the array is read.
  std::optional<Box> box = {};
  /// If this is true, the elements are returned as they are stored, without being decoded.
  bool raw = false;
};

/// Reads an array as a sharded tensor. Each rank reads only the bytes or chunks of its own shard.
/// The format is found from the file's content.
/// The attributes scale_factor, add_offset, _Unsigned, _FillValue and missing_value are applied as
/// xarray applies them, so packed integers become floating-point values, and missing values become
/// NaN.
/// Collective: every rank of the world calls this, or for a sub-mesh every member.
ShardTensor load(const std::string& path, const DeviceMesh& mesh, std::vector<Placement> placements,
                 const ReadOptions& options = {});

/// A tensor with its name in a file, and with what other tools should know about it.
struct NamedArray {
  std::string name = {};
  ShardTensor values = {};
  /// There is one name for each dimension, or none at all.
  std::vector<std::string> dimensions = {};
  Attributes attributes = {};
};

/// These options apply to Zarr only.
struct WriteOptions {
  /// This is the shape of a chunk, for the arrays that have so many dimensions. By default a chunk
  /// has up to 2 MiB, and nearly equal sides.
  Shape chunks = {};
  /// The compression level is from 1 to 22, or 0 for no compression.
  int zstd_level = 1;
  /// These name the dimensions, which by default are "dim_0", "dim_1" and so on. Among several
  /// arrays, they name the first dimensions of each that has so many, and no names of its own.
  std::vector<std::string> dimensions = {};
  /// These describe the one tensor, or else the data set as a whole.
  Attributes attributes = {};
  /// A coordinate labels the elements along its dimensions. If it has one dimension and gives that
  /// no name, it lies along the dimension that has its own name.
  std::vector<NamedArray> coordinates = {};
};

/// Writes a ".npy" file or Zarr v3. The format is Zarr if the name ends in ".zarr", or if its
/// folder is a Zarr group. Outside a group, the array is put in a new one under the name "data",
/// since xarray opens only groups. The result appears whole or not at all, and it replaces nothing
/// but an array or an earlier save. Collective: every rank of the world calls this, or for a
/// sub-mesh every member.
void save(const std::string& path, const ShardTensor& tensor, const WriteOptions& options = {});

/// Writes several tensors of one mesh as a Zarr v3 group, which xarray opens as one data set.
/// Otherwise it works as the `save` above does.
void save(const std::string& path, const std::vector<NamedArray>& arrays,
          const WriteOptions& options = {});

/// Describes one array or group of a file.
struct StoredEntry {
  /// The name is a path within the file, and is empty for the file itself.
  std::string name;
  bool is_array = false;
  /// The format is described for people to read, as in "Zarr v3, bytes, zstd".
  std::string format = {};
  /// The attributes are the text of a JSON object.
  std::string attributes = "{}";
  Shape shape = {};
  /// This is the stored dtype. `load` may decode it to another.
  DType dtype = DType::kFloat64;
  /// The chunk shape is empty if the array is not chunked.
  Shape chunks = {};
  /// This says why the entry cannot be read, and is empty if it can.
  std::string problem = {};
  /// Zarr and NetCDF arrays can have names of dimensions, and Zarr arrays a fill value. A dimension
  /// with no name gets an empty string.
  std::optional<Scalar> fill_value = {};
  std::vector<std::string> dimension_names = {};
  /// This is true for an array of texts. It has a shape, but cannot be a tensor, so `is_array` is
  /// false and there is a `problem`.
  bool is_text = false;
  /// If a chunk is one of Zarr's shards, this is the shape of the chunks within it.
  Shape inner_chunks = {};

  /// Returns the shape of the parts that have to be decoded whole, which is empty if there are
  /// none.
  const Shape& smallest_chunks() const { return inner_chunks.empty() ? chunks : inner_chunks; }
};

/// Lists everything that a file holds, with each group before its members. It does not communicate.
std::vector<StoredEntry> inspect(const std::string& path);

struct ConvertOptions {
  /// This names an array or a group within the source. By default the whole source is converted.
  std::string member = {};
  /// These apply to the arrays that have so many dimensions. Others keep the source's chunks, of
  /// which small ones are merged up to 2 MiB.
  Shape chunks = {};
  int zstd_level = 1;
  /// This function is called as the calling rank works through the blocks.
  std::function<void(int64_t done, int64_t total)> progress = {};
  /// If this is true, a ".npy" file gets the elements as they are stored. Zarr always gets them so.
  bool raw = false;
};

/// Copies a file into a format that `save` writes. Each rank copies one block at a time. Zarr gets
/// the stored elements and texts with their groups, attributes, fill values and names of
/// dimensions, and a ".npy" file gets the values that `load` returns.
/// Returns the members that the target cannot hold, each with a `problem` that says why. A damaged
/// member is an error.
/// Collective: every rank of the world calls this, and gets the same result.
std::vector<StoredEntry> convert(const World& world, const std::string& source,
                                 const std::string& target, const ConvertOptions& options = {});

}  // namespace shardtensor
