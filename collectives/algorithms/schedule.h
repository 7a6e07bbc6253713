#pragma once

#include <absl/functional/function_ref.h>

#include <cstdint>
#include <optional>
#include <vector>

#include "shardtensor/base/comm_plan.h"
#include "shardtensor/collectives/traffic.h"

namespace shardtensor::internal {

/// A collective that MPI or NCCL runs itself.
struct NativeCollective {
  Pattern pattern;
  ReduceOp op;
  Participants participants;
  int root;
  /// The size of each participant's block once it is packed and padded to that of the largest.
  int64_t block_bytes;
  /// What this rank counts as sent and received. The library does not tell, so this is what an
  /// algorithm that wastes nothing would move.
  Traffic traffic;
};

/// One step of an algorithm. A rank makes its local copies, and then exchanges its messages.
struct Round {
  /// A clause that says what happens, for `shardtensor plan`.
  const char* purpose;
  /// This is sparse, unless `native` is set.
  CommPlan plan;
  std::optional<NativeCollective> native = {};
  /// Whether the next round follows before the caller gets control back.
  bool runs_on = false;
};

/// A plan as the rounds of an algorithm. All participants have the same number of rounds, some of
/// which may be empty, so that they stay in step when several plans are in flight.
class Schedule {
 public:
  /// Temporary memory for the cells `box` of the array `like`, with the same indices.
  struct Scratch {
    int like;
    Box box;
    int64_t offset;
  };

  /// Only the dtypes of `arrays` matter, and they have to outlive the schedule.
  explicit Schedule(Arrays arrays) : arrays_(arrays) {}

  /// Appends a round and returns its plan, which is valid until the next round is added.
  CommPlan& add_round(const char* purpose, int most_peers, ReduceOp op = ReduceOp::kSum);
  /// Appends the rounds that `add` appends if this rank `takes_part` in them, and otherwise as many
  /// in which it does nothing.
  void add_or_idle(bool takes_part, absl::FunctionRef<void(Schedule&)> add);
  /// Returns cells in new temporary memory, which can stand in for `cells`.
  ArrayCells add_scratch(const ArrayCells& cells);

  Arrays arrays() const { return arrays_; }
  /// Returns null unless the cells are in temporary memory.
  const Scratch* scratch_of(const ArrayCells& cells) const;
  /// Returns the caller's array that the cells are in, or stand in for.
  int array_of(const ArrayCells& cells) const;
  DType dtype_of(const ArrayCells& cells) const { return arrays_[array_of(cells)].dtype; }
  int64_t bytes_of(const ArrayCells& cells) const {
    return cells.box.shape.numel() * item_size(dtype_of(cells));
  }
  int64_t scratch_bytes() const { return scratch_bytes_; }

  /// One of "direct", "logarithmic", "hierarchical" and "native".
  const char* algorithm = "direct";
  std::vector<Round> rounds;

 private:
  Arrays arrays_;
  std::vector<Scratch> scratch_;  // These arrays are numbered after the caller's.
  int64_t scratch_bytes_ = 0;
};

}  // namespace shardtensor::internal
