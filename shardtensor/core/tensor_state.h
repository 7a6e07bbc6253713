#pragma once

#include <cstdint>
#include <memory>

#include "shardtensor/base/export.h"
#include "shardtensor/base/memory/storage.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/lineage.h"
#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/mesh/halo_options.h"
#include "shardtensor/mesh/layout.h"
#include "shardtensor/mesh/mesh_state.h"
#include "shardtensor/planner/routes/halo_plan.h"

namespace shardtensor::internal {

class HaloWalls;
struct FaceBuffers;

/// Describes the ghost cells for one spec and dtype. It is planned once, and shared by tensors that
/// are alike.
struct Halo {
  /// The options have a boundary for every dimension, and values of the dtype.
  HaloOptions options;
  HaloPlan plan;  ///< The plan is empty outside the mesh.
  uint64_t hash;  ///< This is a hash of the options.
  /// This is null unless walls have more to do than the plan's copies.
  std::shared_ptr<const HaloWalls> walls;
};

/// Plans a halo, without communicating. The `options` come from `checked_halo_options`.
std::shared_ptr<const Halo> make_halo(const ShardSpec& spec, HaloOptions options);

struct HandleEvents;
struct DeferredView;
struct KeptCopy;
struct TransformHistory;
struct ViewOf;

/// Holds the state that the copies of a `ShardTensor` handle share.
struct TensorState {
  TensorState(ShardSpec its_spec, Tensor&& part)
      : spec(std::move(its_spec)), local(std::move(part)) {}

  ShardSpec spec;
  Tensor local;
  Tensor padded;                     ///< This is undefined without a halo.
  std::shared_ptr<const Halo> halo;  ///< This is null without a halo.
  /// For each `Partial` axis, this is the coordinate whose term a write sets. An empty list means 0
  /// for all axes.
  std::vector<int64_t> holders;
  /// For a view, this is the storage of its base, even on a rank that holds only an identity.
  std::shared_ptr<const Storage> shared;

  mutable Lineage lineage;
  /// This says where the tensor was before the transforms that it has been through, if any.
  /// Operators hand it on to their results that have the same placements.
  mutable std::shared_ptr<const TransformHistory> transforms;

  /// This edge leads to the node that produced the value. For a view it may be out of date, so use
  /// `grad_edge_of`.
  mutable GradEdge grad_edge;
  /// This slot keeps the gradient of a leaf. It is null for other tensors.
  mutable std::shared_ptr<GradientSlot> gradient_slot;
  /// This is set for a view that follows the derivative of its base.
  mutable std::shared_ptr<const ViewOf> view_of;
  /// This is the serial number that the base's node had when `grad_edge` was set.
  mutable uint64_t base_serial = 0;
  /// If this is set, the base would not learn of a write through the view.
  mutable bool is_view_under_no_grad = false;
  /// For a view that does not follow the derivative of its base, these are that base, and
  /// `nodes_made_so_far()` when the view was made.
  mutable std::weak_ptr<const TensorState> unfollowed_base;
  mutable uint64_t unfollowed_since = 0;
  /// This is the storage's version when the ghost cells were last filled.
  mutable std::optional<uint64_t> ghosts_filled_at;
  /// This is a version of the storage at which the ghost cells beyond constant edges had their
  /// values.
  mutable std::optional<uint64_t> constant_ghosts_at;
  /// The first exchange of a field whose walls have tensors of values allocates these.
  mutable std::shared_ptr<const std::vector<FaceBuffers>> face_buffers;
  /// These are the events of the handles that are in no group. They are null unless the tensor has
  /// a group.
  mutable std::shared_ptr<HandleEvents> ungrouped_events;
  /// This names the operator that gathered the tensor by indices or a mask, if one did.
  mutable const char* gathered_by = nullptr;
  /// This counts how often a `DataParallel` or `shard_module` has permanently given the tensor new
  /// storage.
  mutable int replications = 0;
  /// This says whether an evaluator made the tensor, or made it as a view of one that it made.
  mutable bool is_deferred = false;
  /// This is set for a view that was taken under an evaluator.
  mutable std::shared_ptr<const DeferredView> deferred_view;
  /// This is the copy that an operator last reduced or gathered, if one did.
  mutable std::shared_ptr<KeptCopy> kept_copy;

  /// Runs any deferred operators that have yet to set the elements.
  void complete() const {
    if (local.defined()) storage().data();
  }

  /// Begins a write that leaves the ghost cells alone, so that constant edges need no refilling.
  void begin_writing_owned_cells(const char* operation) const {
    const bool has_constant_ghosts = constant_ghosts_at == storage().version();
    storage().begin_write(operation);
    if (has_constant_ghosts) constant_ghosts_at = storage().version();
  }

  /// Returns the storage. Tensors that alias each other have the same one, on every rank.
  const Storage& storage() const { return shared != nullptr ? *shared : local.storage(); }
  std::shared_ptr<const Storage> shared_storage() const {
    return shared != nullptr ? shared : local.shared_storage();
  }

  const Layout& layout() const { return spec.layout(); }
  MeshState& mesh() const { return spec.mesh().state(); }
};

inline uint64_t lineage_of(const ShardTensor& tensor) {
  return tensor.shared_state()->lineage.value();
}

/// Returns `tensor`, which is new, after giving it a lineage.
inline ShardTensor with_lineage(ShardTensor tensor, uint64_t lineage) {
  tensor.shared_state()->lineage.reset(lineage);
  return tensor;
}

/// Returns whether nothing else can reach the elements of `tensor`, and they lie as those of a new
/// one do.
bool is_sole_owner(const ShardTensor& tensor);

/// Wraps this rank's `padded` shard in a tensor. The shard fits `spec`, and `halo` if there is one.
SHARDTENSOR_EXPORT ShardTensor wrap(ShardSpec spec, Tensor padded,
                                    std::shared_ptr<const Halo> halo = nullptr);

/// Makes every copy of `handle` stand for another tensor.
void rebind(const ShardTensor& handle, TensorState state);

/// Fills one term of a `Partial` tensor with the value that leaves the bits of the other terms
/// unchanged.
void fill_with_identity(const Tensor& term, const ShardSpec& spec);

/// Returns the shape of this rank's shard, with the ghost cells of `halo` if there is one.
Shape padded_shape(const ShardSpec& spec, const Halo* halo);

/// Allocates this rank's shard of a new tensor, with its elements unset. If only this rank runs out
/// of memory, the `partners` that are about to wait for it, if any, learn of that.
SHARDTENSOR_EXPORT Tensor allocate_local(const char* operation, ProcessGroup* partners,
                                         const Shape& shape, DType dtype, Device device);

/// Allocates a tensor, with its elements unset. The `partners` are the members of its mesh unless
/// given.
ShardTensor allocate(const char* operation, const ShardSpec& spec, DType dtype,
                     std::shared_ptr<const Halo> halo = nullptr, ProcessGroup* partners = nullptr);

}  // namespace shardtensor::internal
