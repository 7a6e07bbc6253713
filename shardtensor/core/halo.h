#pragma once

#include <memory>
#include <vector>

#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/mesh/halo_options.h"

namespace shardtensor {

namespace internal {
class GhostFill;
}  // namespace internal

// All of these functions are collective: every member of the mesh calls them, in the same order,
// even with an empty shard. Bad arguments throw on every rank before anything is sent.

/// Returns a copy of `tensor` whose storage has ghost cells around each rank's part, already
/// filled; those that the options leave out or keep are 0. `Partial` axes are reduced to
/// `Replicate` first.
ShardTensor with_halo(const ShardTensor& tensor, const HaloOptions& options);

/// Fills the ghost cells from the ranks that own them and from the edges. Walls read the present
/// values of their tensors. The interior is not copied.
void exchange_halo(const ShardTensor& field);
/// Exchanges the halos of several fields of one mesh, of any dtypes and shapes, in one round.
void exchange_halo(const std::vector<ShardTensor>& fields);

/// A `HaloExchange` is a halo exchange in progress. It keeps its fields alive, and completes when
/// it is destroyed.
class HaloExchange {
 public:
  /// Makes an exchange that is already complete.
  HaloExchange() = default;
  HaloExchange(HaloExchange&& other) noexcept;
  HaloExchange& operator=(HaloExchange&& other) noexcept;
  ~HaloExchange();

  /// Returns once the ghost cells are filled. A second call returns at once.
  void wait();

 private:
  friend HaloExchange start_halo_exchange(const std::vector<ShardTensor>& fields);
  explicit HaloExchange(std::vector<ShardTensor> fields);
  void wait_quietly() noexcept;

  std::vector<ShardTensor> fields_;
  std::shared_ptr<internal::GhostFill> fill_;
};

/// Starts `exchange_halo`. The ghost cells get the values that the owned cells have now, and can
/// be read once `wait()` has returned. An operator, `fill` or `copy_from` that writes to the field
/// before then completes the exchange first.
///
///     HaloExchange exchange = start_halo_exchange(u);
///     update_interior(u, next);
///     exchange.wait();
///     update_edges(u, next);
[[nodiscard]] HaloExchange start_halo_exchange(const ShardTensor& field);
[[nodiscard]] HaloExchange start_halo_exchange(const std::vector<ShardTensor>& fields);

/// This is the adjoint of `exchange_halo`, as used to deposit particles on a grid. It adds each
/// ghost cell to the cell that would have filled it, and then sets all ghost cells to 0. What lies
/// beyond a constant edge, or in corners that the halo leaves out, is dropped; what lies beyond a
/// `Keep()` edge stays. What lies beyond a Dirichlet wall is subtracted.
void accumulate_halo(const ShardTensor& field);
void accumulate_halo(const std::vector<ShardTensor>& fields);

}  // namespace shardtensor
