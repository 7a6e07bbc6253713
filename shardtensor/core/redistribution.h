#pragma once

#include "shardtensor/core/tensor_state.h"
#include "shardtensor/planner/routes/redistribution_route.h"

namespace shardtensor::internal {

/// One end of a move: a layout, and this rank's part under it, which may be undefined if it has
/// none.
struct ShardView {
  const Layout& layout;
  const Tensor& local;
};

/// A move from or to a mesh.
struct Redistribution {
  const char* operation;
  /// This mesh's groups carry the move.
  const MeshState& mesh;
  /// Whether the ranks of the two ends together are just the mesh's members.
  bool is_among_members;
  DType dtype;
  int root = -1;
  /// This is the mesh at the other end, if there is one.
  const MeshState* other_mesh = nullptr;
  /// Whether the CPU carries the move, with copies for the ends that are on a GPU. It is the same
  /// on all ranks.
  bool is_through_host = false;

  /// Returns the ranks that have to learn if this one drops out, or null if it takes no part.
  ProcessGroup* partners() const {
    return is_among_members ? mesh.members.get() : mesh.world_group.get();
  }

  /// Fills `target` with the value of `source`, by their cached plan. Collective over both ends.
  /// A sum or product of halves is rounded once.
  void run(ShardView source, ShardView target) const;
};

/// Returns `tensor` in new storage under `spec`, on any mesh, as the call `operation`. It is
/// allowed under `no_communication`. The result has `halo`, if that is given, with the ghost cells
/// unset.
ShardTensor redistribute_as(const char* operation, const ShardTensor& tensor, const ShardSpec& spec,
                            std::shared_ptr<const Halo> halo = nullptr);

/// Does what `redistribute_as` does, for a result that nothing writes to. That may therefore share
/// its storage with the result of an earlier call; see `KeptCopies`.
ShardTensor redistribute_to_read(const ShardTensor& tensor, const ShardSpec& spec);

}  // namespace shardtensor::internal
