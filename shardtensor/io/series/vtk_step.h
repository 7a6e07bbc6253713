#pragma once

#include "shardtensor/io/series/series_store.h"
#include "shardtensor/io/series/vtk_xml.h"

namespace shardtensor::internal {

/// One step of a grid or of particles, divided into VTK's pieces.
///
/// A piece has the cells, or the particles, of one rank's shard. It also has the nodes on all their
/// sides, since VTK leaves a gap between pieces that share none.
class VtkStep {
 public:
  /// Throws if VTK cannot hold the fields. It does not communicate.
  VtkStep(const SeriesTarget& target, const std::vector<NamedArray>& fields);

  /// Gathers this rank's piece, and submits the tasks that write it under `key` of the folder at
  /// `path`. The first member's tasks write the summary too. Collective over the mesh's members.
  void write(const std::vector<NamedArray>& fields, const std::string& path, const std::string& key,
             absl::FunctionRef<void(SeriesStore::Task)> submit) const;

  static std::string summary_name(const SeriesOptions& options);
  /// Returns whether a step's folder can have a file of this name.
  static bool is_step_file(const std::string& name);

 private:
  bool has_particles() const { return !target_.options.positions.empty(); }
  /// Returns the number of each field's first dimensions that say where a value is.
  int ndim() const { return static_cast<int>(axes_.size()); }

  void plan_grid(const std::vector<NamedArray>& fields);
  void plan_particles(const std::vector<NamedArray>& fields);
  void plan_array(const NamedArray& field, int64_t coordinates);
  std::vector<std::optional<Box>> pieces_following(const NamedArray& field) const;
  VtkExtent extent_of(const Box& nodes) const;
  VtkPiece describe_piece(int64_t member) const;
  std::string field_data_of(const std::vector<NamedArray>& fields) const;
  Tensor gather_array(const ShardTensor& values, const VtkArray& array, int64_t member) const;

  const SeriesTarget& target_;
  VtkDataset dataset_;
  // This counts the nodes along each dimension, or the particles.
  Shape nodes_;
  // This gives each dimension's axis: 0 for x, 1 for y and 2 for z.
  std::vector<int> axes_;
  // These are the nodes or particles of each member of the mesh that writes a piece.
  std::vector<std::optional<Box>> pieces_;
};

}  // namespace shardtensor::internal
