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

/// Ghost cells for one spec and dtype, planned once and shared by tensors that are alike.
struct Halo {
  HaloOptions options;  ///< With a boundary for every dimension, and values of the dtype.
  HaloPlan plan;        ///< Empty outside the mesh.
  uint64_t hash;        ///< Of the options.
};

/// `options` are already as `Halo` wants them. Does not communicate.
std::shared_ptr<const Halo> make_halo(const ShardSpec& spec, HaloOptions options);

struct HandleEvents;
struct ViewOf;

/// What stands behind a `ShardTensor`.
struct TensorState {
  TensorState(ShardSpec its_spec, Tensor&& part)
      : spec(std::move(its_spec)), local(std::move(part)) {}

  ShardSpec spec;
  Tensor local;
  Tensor padded;                     ///< Undefined without a halo.
  std::shared_ptr<const Halo> halo;  ///< Null without one.
  /// By axis: the coordinate whose term a write sets, if the axis is `Partial`. Empty for all 0.
  std::vector<int64_t> holders;
  /// Of a view: its base's storage, even on a rank that holds only an identity.
  std::shared_ptr<const Storage> shared;

  mutable Lineage lineage;

  /// Where its value comes from. For a view this may be out of date, so use `grad_edge_of`.
  mutable GradEdge grad_edge;
  /// Where the gradient of a leaf is kept. It is null for other tensors.
  mutable std::shared_ptr<GradientSlot> gradient_slot;
  /// It is set for a view that follows the derivative of its base.
  mutable std::shared_ptr<const ViewOf> view_of;
  /// The serial number that the node of that base had when `grad_edge` was set.
  mutable uint64_t base_serial = 0;
  /// Its base would not learn of a write through it.
  mutable bool is_view_under_no_grad = false;
  /// The storage's version when the ghost cells were last filled.
  mutable std::optional<uint64_t> ghosts_filled_at;
  /// A version of the storage at which the ghost cells beyond constant edges had their values.
  mutable std::optional<uint64_t> constant_ghosts_at;
  /// Those of its handles that are in no group. It is null unless the tensor has a group.
  mutable std::shared_ptr<HandleEvents> ungrouped_events;
  /// The operator that gathered it by indices or a mask, if one did.
  mutable const char* gathered_by = nullptr;
  /// How often a `DataParallel` has given it new storage for good.
  mutable int replications = 0;

  /// Tensors that alias have the same one, on every rank.
  const Storage& storage() const { return shared != nullptr ? *shared : local.storage(); }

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

/// Whether nothing else can reach the elements of `tensor`, and they lie as those of a new one do.
bool is_sole_owner(const ShardTensor& tensor);

/// A tensor around this rank's `padded` part, which fits `spec` and `halo`, if there is one.
SHARDTENSOR_EXPORT ShardTensor wrap(ShardSpec spec, Tensor padded,
                                    std::shared_ptr<const Halo> halo = nullptr);

/// Makes every copy of `handle` stand for another tensor.
void rebind(const ShardTensor& handle, TensorState state);

/// Sets a term of a `Partial` spec to what leaves the others' bits as they are.
void fill_with_identity(const Tensor& term, const ShardSpec& spec);

/// The shape of that part.
Shape padded_shape(const ShardSpec& spec, const Halo* halo);

/// This rank's part of a new tensor, unset. If only this rank runs out of memory, the `partners`
/// that are about to wait for it, if any, learn of that.
SHARDTENSOR_EXPORT Tensor allocate_local(const char* operation, ProcessGroup* partners,
                                         const Shape& shape, DType dtype, Device device);

/// A new tensor, unset. The `partners` are the members of its mesh unless given.
ShardTensor allocate(const char* operation, const ShardSpec& spec, DType dtype,
                     std::shared_ptr<const Halo> halo = nullptr, ProcessGroup* partners = nullptr);

}  // namespace shardtensor::internal
