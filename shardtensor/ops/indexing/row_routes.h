#pragma once

#include <optional>
#include <vector>

#include "shardtensor/base/util/lru_cache.h"
#include "shardtensor/kernels/rows.h"
#include "shardtensor/ops/indexing/peers.h"

namespace shardtensor::internal {

/// A row of the shard that one of some peers holds.
struct RowAddress {
  int64_t holder;  ///< The peer's position in its list.
  int64_t row;
};

/// Rows that are on their way. Destroying this waits for the messages, and drops them.
struct RowTransfer {
  /// This has a row for each wanted row: the result of a fetch, or the terms of a sum.
  Tensor list;
  int dim = 0;
  Tensor outgoing = {};
  Tensor incoming = {};
  std::optional<PendingPlan> messages = {};
};

/// Records which rows ranks ask of each other along some axes of a mesh. Finding that out is
/// collective, and then serves to fetch the rows or to add to them any number of times. Those calls
/// are collective too, but send messages only between ranks that have rows for each other.
///
/// The *holders* are the ranks along the axes from this one, in row-major order. `held` is this
/// rank's part of the tensor that has the rows.
class RowRoutes {
 public:
  /// Holder h has the rows from `starts[h]` up to `starts[h + 1]`, and some holder has each row.
  RowRoutes(const DeviceMesh& mesh, const std::vector<int>& axes, std::vector<int64_t> wanted,
            const Starts& starts, const Fingerprint& specs);
  RowRoutes(const DeviceMesh& mesh, const std::vector<int>& axes,
            const std::vector<RowAddress>& wanted, const Fingerprint& specs);
  /// Makes the routes of a rank that holds all the rows that it wants, as every other rank does.
  explicit RowRoutes(std::vector<int64_t> wanted) : own_(std::move(wanted)) {}
  /// Makes the routes of a rank that deals only with rows that it holds, at some places of its
  /// list.
  explicit RowRoutes(RowMap own) : own_(std::move(own)) {}

  /// Sets row i of `out` to the i-th wanted row.
  void fetch(const Tensor& out, const Tensor& held, int dim) const;
  /// This is the adjoint. It adds row i of `updates` to the i-th wanted row of `held`. If `held` is
  /// of a narrower dtype, each row's sum is rounded once.
  void sum_into(const Tensor& held, const Tensor& updates, int dim) const;
  /// Works as `sum_into` does with any `op`, on tensors of one dtype.
  void combine_into(ReduceOp op, const Tensor& held, const Tensor& updates, int dim) const;

  // These do the same in two steps, on a new `transfer` that has its `list` and `dim`. The list is
  // in use until the second step, whereas `held` is in use only during the step that takes it.

  void start_fetch(RowTransfer& transfer, const Tensor& held, bool waits_at_once = false) const;
  void finish_fetch(RowTransfer& transfer) const;
  void start_sum(RowTransfer& transfer, bool waits_at_once = false) const;
  void finish_sum(RowTransfer& transfer, const Tensor& held) const;

 private:
  /// The plans for rows of one shape. A fetch sends from array 0 to array 1.
  struct Plans {
    Shape row_shape;
    int dim;
    CommPlan fetch;
    CommPlan sum;
  };
  /// The rows of `held` that get a term, and the maps to a table of only those.
  struct Touched {
    RowMap rows;
    RowMap own;
    RowMap served;
  };

  void ask(std::vector<int64_t> wanted, const Starts& starts);
  const Plans& plans_for(const RowTransfer& transfer) const;
  const Touched& touched() const;
  bool is_direct() const { return others_.size() == 0; }
  void start(RowTransfer& transfer, const CommPlan& plan, Arrays arrays, bool waits_at_once) const;
  void start_combining(ReduceOp op, RowTransfer& transfer, bool waits_at_once) const;

  std::optional<Peers> holders_;  // This is empty if the rank is the only holder.
  RowMap own_;                    // This takes the rank's own rows from `held` to the list.
  RowMap served_;                 // This takes the rows that others want from `held`.
  /// This takes the rows that arrive to the list. Without it, they arrive in the list itself.
  RowMap others_;
  int64_t asked_count_ = 0;
  std::vector<PeerRows> asked_of_;
  std::vector<PeerRows> served_to_;
  int most_peers_ = 0;
  mutable LruList<Plans> plans_{8};
  mutable std::optional<Touched> touched_;
};

}  // namespace shardtensor::internal
