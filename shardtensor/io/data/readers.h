#pragma once

// A reader presents a data set in files as numbered samples of named tensors.

#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardtensor/nn/value.h"

namespace shardtensor {
namespace internal {
struct ReaderState;
}  // namespace internal

namespace data {

struct Sample {
  /// Returns a field, and throws if the sample has none of that name.
  const nn::Value& operator[](const std::string& field) const;

  /// The fields are `Tensor`s and maps of them. If the reader has a mesh, they are `ShardTensor`s
  /// instead.
  nn::Map fields = {};
  nn::Map metadata = {};
};

/// Every reader takes these options.
struct ReaderOptions {
  /// The entries of the folder that match this pattern are the samples. Names may have * and ?, and
  /// ** stands for any folders between. Each reader has its own default.
  std::string pattern = {};
  /// The seed, the epoch and a sample's index decide that sample's windows.
  uint64_t seed = 0;
  /// If this is true, a sample's metadata include its "index".
  bool include_index = true;
  /// If this is a GPU, the tensors' memory is pinned for copies to it.
  Device pin_for = {};
  /// With a mesh, the fields are `ShardTensor`s, of which each rank reads only its shard.
  std::optional<DeviceMesh> mesh = {};
  /// A key names a field, or a map of fields as in "interior/point_data". Other fields are
  /// replicated.
  std::map<std::string, std::vector<Placement>> placements = {};
  /// If this is true, arrays are returned as they are stored, and not decoded as `load` decodes
  /// them.
  bool raw = false;
};

/// A handle on a data set. Several threads may read from it, unless it has a mesh.
class Reader {
 public:
  int64_t size() const;
  /// Reads a sample. A negative index counts from the end. With a mesh this is collective, as
  /// `load` is.
  Sample operator[](int64_t index) const;

  /// Sets the epoch, which decides the windows of `operator[]`, and is 0 at first. A `Loader` has
  /// an epoch of its own.
  void set_epoch(int64_t epoch) const;
  /// Closes the files that the reader keeps open. A later read opens them again.
  void close() const;

  // These two are for the library's own use.
  explicit Reader(std::shared_ptr<internal::ReaderState> state) : state_(std::move(state)) {}
  internal::ReaderState& state() const { return *state_; }

 private:
  std::shared_ptr<internal::ReaderState> state_;
};

/// Subsampling keeps one cyclic window of `n_points` rows. The window is the same for all the
/// targets that a sample has as arrays.
struct Subsampling {
  std::optional<int64_t> n_points = {};
  std::vector<std::string> target_keys = {};
};

struct FieldOptions {
  /// These are the fields to read, by default the first sample's own arrays. Each name is looked up
  /// among a sample's arrays, then its attributes, and then `defaults`. The default leaves out
  /// members that cannot be tensors, and lists them in the metadata "left_out".
  std::vector<std::string> fields = {};
  std::map<std::string, Tensor> defaults = {};
  /// In a stack, the length of this array gives the number of samples. By default the first array's
  /// does.
  std::string index_key = {};
  Subsampling subsampling = {};
};

// For these three readers, `path` is a folder with a group or file for each sample ("*.zarr",
// "*.npz" or "*.h5"). It may also be one such group or file, a *stack*, whose arrays have the
// samples along dimension 0.
Reader zarr_reader(const std::string& path, const FieldOptions& fields = {},
                   const ReaderOptions& options = {});
Reader numpy_reader(const std::string& path, const FieldOptions& fields = {},
                    const ReaderOptions& options = {});
Reader hdf5_reader(const std::string& path, const FieldOptions& fields = {},
                   const ReaderOptions& options = {});

/// Reads NetCDF files of any format, with one sample for each index along `dimension`, as in
/// "time". `path` is a file, or a folder of files ("*.nc") whose samples follow each other. The
/// default fields are the variables that have the dimension, but for its own coordinate. A field
/// without the dimension is read whole in every sample.
Reader netcdf_reader(const std::string& path, const std::string& dimension,
                     const FieldOptions& fields = {}, const ReaderOptions& options = {});

struct StlOptions {
  /// These are the fields to compute, by default all of "stl_coordinates", "stl_faces",
  /// "stl_centers", "stl_areas" and "surface_normals".
  std::vector<std::string> fields = {};
  /// Files whose names contain any of these texts are skipped.
  std::vector<std::string> exclude = {"single_solid"};
};

/// Reads surfaces. Each folder within `path` that has an STL file is a sample, and the first such
/// file in it is read. Equal vertices are merged.
Reader stl_reader(const std::string& path, const StlOptions& stl = {},
                  const ReaderOptions& options = {});

/// The most cells and points to keep of a mesh. A window of cells is taken first, and then a window
/// of points.
struct MeshLimits {
  std::optional<int64_t> cells = {};
  std::optional<int64_t> points = {};
};

/// Reads PhysicsNeMo's meshes ("**/*.pmsh"), stored as memory-mapped files or as Zarr. A sample has
/// "points" and "cells", and the maps "point_data", "cell_data" and "global_data".
Reader mesh_reader(const std::string& path, const MeshLimits& limits = {},
                   const ReaderOptions& options = {});

struct DomainOptions {
  /// The limits apply to the interior, and to each stored boundary.
  MeshLimits limits = {};
  bool drop_interior_cells = false;
  bool drop_stored_boundaries = false;
  /// This maps the name of each further boundary to a pattern, which is relative to the folder that
  /// the sample is in. These meshes are read whole.
  std::map<std::string, std::string> extra_boundaries = {};
};

/// Reads PhysicsNeMo's domains ("**/*.pdmsh"). A sample has the mesh "interior", a map of
/// "boundaries", and "global_data".
Reader domain_mesh_reader(const std::string& path, const DomainOptions& domain = {},
                          const ReaderOptions& options = {});

/// Reads samples of `Tensor`s by calling a function. A `Loader` calls it on several threads at
/// once.
Reader function_reader(int64_t size, std::function<Sample(int64_t index)> read,
                       const ReaderOptions& options = {});

}  // namespace data
}  // namespace shardtensor
