#pragma once

#include <cstddef>
#include <functional>
#include <iosfwd>
#include <memory>
#include <string>
#include <vector>

#include "shardtensor/base/box.h"
#include "shardtensor/mesh/cuts.h"
#include "shardtensor/mesh/device_mesh.h"
#include "shardtensor/mesh/placement.h"

namespace shardtensor {

namespace internal {
class Layout;
}  // namespace internal

/// Says which rank of a mesh holds which part of a tensor. It is an immutable value, complete when
/// made, and no method communicates. Specs that differ only in their cuts are not equal.
class ShardSpec {
 public:
  /// Takes one placement per mesh axis. Throws if the arguments do not fit together.
  explicit ShardSpec(const DeviceMesh& mesh, const Shape& shape, std::vector<Placement> placements,
                     const Cuts& cuts = {});

  /// Makes the spec, on a new mesh, of a decomposition that the program already has. Each rank
  /// passes the global indices that it owns, or `Box()` to stay outside the mesh. Axis d of the
  /// mesh shards dimension d, and the ranks may be in any order.
  ///
  /// Collective over the world. Throws on every rank unless the boxes are the cells of a grid.
  static ShardSpec from_boxes(const World& world, const Box& own, const MeshOptions& options = {});

  const DeviceMesh& mesh() const { return core_->mesh; }
  /// Returns the global shape.
  const Shape& shape() const;
  /// Returns the placements, in which no dimension is negative.
  const std::vector<Placement>& placements() const;
  /// Returns the lengths of every dimension's pieces.
  Cuts cuts() const;

  /// Returns the global indices that a world rank holds. For a rank outside the mesh, all offsets
  /// and extents are 0.
  Box box(int rank) const;
  Box local_box() const { return box(mesh().world().rank()); }

  /// Returns a hash that is the same for equal specs, on every rank and in every run.
  size_t hash() const;

  friend bool operator==(const ShardSpec& a, const ShardSpec& b);

  // The remaining members are for the library's own use.
  explicit ShardSpec(DeviceMesh mesh, internal::Layout layout);
  explicit ShardSpec(DeviceMesh mesh, std::shared_ptr<const internal::Layout> layout);
  const internal::Layout& layout() const { return *core_->layout; }

 private:
  // The members are behind one pointer, since every result of an operator copies a spec.
  struct Core {
    DeviceMesh mesh;
    const internal::Layout* layout;
  };

  std::shared_ptr<const Core> core_;
};

/// Returns a text such as "ShardSpec([10, 4], [Shard(0)], dimension 0 cut 3+3+3+1, DeviceMesh(4,
/// gloo))".
std::string to_string(const ShardSpec& spec);
std::ostream& operator<<(std::ostream& out, const ShardSpec& spec);

}  // namespace shardtensor

template <>
struct std::hash<shardtensor::ShardSpec> {
  size_t operator()(const shardtensor::ShardSpec& spec) const { return spec.hash(); }
};
