#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardtensor/io/arrays.h"

namespace shardtensor {
namespace internal {
class OpenSeries;
}  // namespace internal

struct SeriesOptions {
  /// These name the dimensions of the grid, which come first in each field. Any further dimensions
  /// hold components. ParaView shows dimension 0 along x, unless these are "x", "y" and "z" in
  /// another order.
  std::vector<std::string> dimensions = {};
  /// These are the position of the grid's first node, by default 0, and the distance between nodes,
  /// by default 1. Each has an entry for each dimension of the grid, or one for all.
  std::vector<double> origin = {};
  std::vector<double> spacing = {};
  /// These fields have a value for each cell between the nodes. The others have one for each node.
  std::vector<std::string> cell_fields = {};
  /// If this names a field of shape [count, 1 to 3], the series has particles at those positions
  /// instead of a grid, and each field has a row for each particle.
  std::string positions = {};

  /// These describe the series as a whole.
  Attributes attributes = {};
  /// These describe the times, as {{"units", "days since 2000-01-01"}} does.
  Attributes time_attributes = {};
  /// These three are for Zarr only, and are as in `WriteOptions`. They leave out the time.
  std::vector<NamedArray> coordinates = {};
  Shape chunks = {};
  int zstd_level = 1;

  /// This goes on with the series at the path, if there is one. Its steps up to this time stay, and
  /// later ones are dropped when the first new step is written.
  std::optional<double> resume_after = {};
  /// This replaces the series at the path, if there is one, when the first new step is written.
  bool overwrite = false;
  /// This makes `append` return once it has copied the fields, which a thread then writes.
  bool background = false;
};

/// Writes fields at one time after another: for xarray if the path ends in ".zarr", or for ParaView
/// if it ends in ".pvd". A step appears with all its fields or not at all, even if the job is
/// killed.
///
/// All calls but `times` are collective: every rank of the world makes them, or for a sub-mesh
/// every member. A failure on any rank throws on every rank, and leaves the committed steps as they
/// are.
class SeriesWriter {
 public:
  /// Locks the path against other writers. Throws if it has steps already, unless the options say
  /// what becomes of them.
  SeriesWriter(const DeviceMesh& mesh, const std::string& path, const SeriesOptions& options = {});
  SeriesWriter(SeriesWriter&&) noexcept;
  /// Calls `wait`, unless an exception destroys the writer.
  ~SeriesWriter() noexcept(false);

  /// Adds a step, whose time is later than the last one's. The fields are on the writer's mesh, in
  /// any layouts, and have the same names, shapes and dtypes at every step. Only the number of
  /// particles in a ".pvd" series may change.
  ///
  /// It first calls `wait`. It does nothing more if the series has just been resumed after `time`,
  /// and has that step already.
  void append(double time, const std::vector<NamedArray>& fields);

  /// Commits the step that is being written in the background, if there is one.
  void wait();

  /// Returns the times of the committed steps, without those that are to be dropped.
  const std::vector<double>& times() const;

 private:
  internal::OpenSeries& open() const;

  std::unique_ptr<internal::OpenSeries> open_;
};

}  // namespace shardtensor
