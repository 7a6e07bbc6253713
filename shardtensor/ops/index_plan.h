#pragma once

#include <memory>

#include "shardtensor/core/shard_tensor.h"

namespace shardtensor {

namespace internal {
class IndexPlanState;
struct PendingRows;
}  // namespace internal

/// An `IndexExchange` is a gather or a scatter-add in progress. It keeps its tensors alive, and
/// completes when it is destroyed.
class IndexExchange {
 public:
  /// Makes an exchange that is already complete, with an undefined result.
  IndexExchange();
  IndexExchange(IndexExchange&& other) noexcept;
  IndexExchange& operator=(IndexExchange&& other) noexcept;
  ~IndexExchange();

  /// Completes the exchange, and returns what the blocking call would. Every member of the mesh
  /// waits at the same point among its calls. A second call returns the same tensor at once.
  ShardTensor wait();

 private:
  friend class IndexPlan;
  explicit IndexExchange(std::unique_ptr<internal::PendingRows> pending);
  void wait_quietly() noexcept;

  std::unique_ptr<internal::PendingRows> pending_;
  ShardTensor result_;
};

/// An `IndexPlan` is a stored exchange of rows by index, like PETSc's `VecScatter`. A *row* is all
/// that a tensor has at one index of its first dimension. Copies are cheap and share the plan.
///
///     auto plan = IndexPlan::from_local(u.spec(), from_vector(ghost_ids, {ghost_ids.size()}));
///     ShardTensor ghosts = plan.gather(u);
///     plan.scatter_add(fluxes, residual);
///
/// One plan serves tensors of any dtype and any further dimensions. A tensor whose rows are not cut
/// as planned is redistributed first. The calls are collective over the mesh, but send messages
/// only between ranks that have rows for each other. They have derivatives.
class IndexPlan {
 public:
  /// Makes an undefined plan, which allows only assignment and `defined()`.
  IndexPlan() = default;

  /// Plans `index_select(x, 0, index)` for tensors `x` whose rows are cut as those of `spec`. The
  /// index is one-dimensional and of an integer dtype, may repeat, and counts from the end where
  /// negative. It is read now, on the host.
  ///
  /// Collective over the mesh. An index that is out of range throws on every member.
  IndexPlan(const ShardSpec& spec, const ShardTensor& index);

  /// Plans for the global indices that each rank passes, on the CPU or on the mesh's device. The
  /// `local()` part of a gather then has the rows that this rank asked for, in that order.
  ///
  /// Collective over the whole world, like the `from_local` that infers a shape.
  static IndexPlan from_local(const ShardSpec& spec, const Tensor& own_indices);

  bool defined() const { return state_ != nullptr; }
  /// Returns the spec of what `gather` makes of a one-dimensional tensor.
  const ShardSpec& gathered_spec() const;

  /// Returns the tensor whose row i is row `index[i]` of `x`. If `out` is given, the rows are
  /// stored there and it is returned.
  ShardTensor gather(const ShardTensor& x, const ShardTensor& out = {}) const;

  /// This is the adjoint of `gather`. It adds row i of `rows` to row `index[i]` of `target`, in
  /// place, and returns `target`. Without a target, it adds to a new tensor of zeros.
  ShardTensor scatter_add(const ShardTensor& rows, const ShardTensor& target = {}) const;

  /// These start the same two calls. They read the first argument now, and use the second only in
  /// `wait()`, so the program may read and write both meanwhile.
  [[nodiscard]] IndexExchange start_gather(const ShardTensor& x, const ShardTensor& out = {}) const;
  [[nodiscard]] IndexExchange start_scatter_add(const ShardTensor& rows,
                                                const ShardTensor& target = {}) const;

 private:
  const internal::IndexPlanState& state(const char* operation) const;

  std::shared_ptr<const internal::IndexPlanState> state_;
};

}  // namespace shardtensor
