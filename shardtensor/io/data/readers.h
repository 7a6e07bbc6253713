#pragma once

// Data sets in files, as numbered samples of named tensors.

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
  /// Throws if there is none such.
  const nn::Value& operator[](const std::string& field) const;

  /// `Tensor`s, or from a reader with a mesh `ShardTensor`s, and maps of them.
  nn::Map fields = {};
  nn::Map metadata = {};
};

/// What all readers take.
struct ReaderOptions {
  /// Which entries of the folder are samples, with * and ? in names and ** for any folders between.
  /// Each reader has its own default.
  std::string pattern = {};
  /// With the epoch and a sample's index, it decides that sample's windows.
  uint64_t seed = 0;
  /// Whether the metadata have the "index".
  bool include_index = true;
  /// A GPU to pin the tensors' memory for.
  Device pin_for = {};
  /// Makes the fields `ShardTensor`s, of which each rank reads only its part.
  std::optional<DeviceMesh> mesh = {};
  /// By field, or by map of fields as in "interior/point_data". Others are replicated.
  std::map<std::string, std::vector<Placement>> placements = {};
  /// Whether to give arrays as they are stored, and not decoded as `load` decodes them.
  bool raw = false;
};

/// A handle on a data set. Several threads may read from it, unless it has a mesh.
class Reader {
 public:
  int64_t size() const;
  /// Counts from the end if negative. With a mesh it is collective, as `load` is.
  Sample operator[](int64_t index) const;

  /// Chooses the windows of `operator[]`. It starts at 0. A `Loader` has an epoch of its own.
  void set_epoch(int64_t epoch) const;
  /// Closes the files that it keeps open. A later read opens them again.
  void close() const;

  // For the library's own use.
  explicit Reader(std::shared_ptr<internal::ReaderState> state) : state_(std::move(state)) {}
  internal::ReaderState& state() const { return *state_; }

 private:
  std::shared_ptr<internal::ReaderState> state_;
};

/// Keeps one cyclic window of rows, the same for all targets that a sample has as arrays.
struct Subsampling {
  std::optional<int64_t> n_points = {};
  std::vector<std::string> target_keys = {};
};

struct FieldOptions {
  /// By default, the first sample's own arrays. Each is an array, or else an attribute, or else a
  /// default.
  std::vector<std::string> fields = {};
  std::map<std::string, Tensor> defaults = {};
  /// In a stack, the array whose length counts, instead of the first.
  std::string index_key = {};
  Subsampling subsampling = {};
};

// `path` is a folder with a group or file for each sample ("*.zarr", "*.npz" or "*.h5"), or is
// itself one, a *stack*, whose arrays have the samples along dimension 0.
Reader zarr_reader(const std::string& path, const FieldOptions& fields = {},
                   const ReaderOptions& options = {});
Reader numpy_reader(const std::string& path, const FieldOptions& fields = {},
                    const ReaderOptions& options = {});
Reader hdf5_reader(const std::string& path, const FieldOptions& fields = {},
                   const ReaderOptions& options = {});

struct StlOptions {
  /// By default all of "stl_coordinates", "stl_faces", "stl_centers", "stl_areas" and
  /// "surface_normals".
  std::vector<std::string> fields = {};
  /// Files whose names have any of these are passed over.
  std::vector<std::string> exclude = {"single_solid"};
};

/// Each folder within `path` that has an STL file is a sample, of which the first is read. Equal
/// vertices are merged.
Reader stl_reader(const std::string& path, const StlOptions& stl = {},
                  const ReaderOptions& options = {});

/// Windows of cells first, and then of points.
struct MeshLimits {
  std::optional<int64_t> cells = {};
  std::optional<int64_t> points = {};
};

/// PhysicsNeMo's meshes ("**/*.pmsh"), memory-mapped or as Zarr. A sample has "points" and "cells",
/// and the maps "point_data", "cell_data" and "global_data".
Reader mesh_reader(const std::string& path, const MeshLimits& limits = {},
                   const ReaderOptions& options = {});

struct DomainOptions {
  /// For the interior and for each stored boundary.
  MeshLimits limits = {};
  bool drop_interior_cells = false;
  bool drop_stored_boundaries = false;
  /// By name, a pattern from the folder that the sample is in. These meshes are read whole.
  std::map<std::string, std::string> extra_boundaries = {};
};

/// Its domains ("**/*.pdmsh"). A sample has the mesh "interior", a map of "boundaries", and
/// "global_data".
Reader domain_mesh_reader(const std::string& path, const DomainOptions& domain = {},
                          const ReaderOptions& options = {});

/// Samples of `Tensor`s from a function, which a `Loader` calls on several threads.
Reader function_reader(int64_t size, std::function<Sample(int64_t index)> read,
                       const ReaderOptions& options = {});

}  // namespace data
}  // namespace shardtensor
