#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "shardtensor/base/box.h"
#include "shardtensor/base/reduce_op.h"
#include "shardtensor/base/strided/region.h"

namespace shardtensor::internal {

/// A collective of at most this many bytes in all is *small*: it takes few messages, even if some
/// bytes then travel more than once.
inline constexpr int64_t kSmallCollectiveBytes = 128 << 10;

/// Among at most this many ranks, one message to each of the others counts as few.
inline constexpr int kFewRanks = 8;

/// The memory that a plan is run on. A plan refers to each array by its position here.
using Arrays = std::span<const Region>;

/// Some cells of one array.
struct ArrayCells {
  int array = 0;
  Box box = {};
  /// If this is not empty, the cells start at `box.offset` and move by these steps. A step is 1, or
  /// -1 at a reflecting edge, or 0 at a replicating one.
  Shape steps = {};
};

Region region_of(const Region& array, const ArrayCells& cells);

/// Cells that go to, or come from, a world rank, which may be the rank itself.
struct Message {
  int peer = 0;
  ArrayCells cells = {};
  /// Whether a receive is reduced into its cells instead of overwriting them.
  bool combines = false;
};

/// Cells that stay within the rank. They are in place by the time that a plan has started.
struct LocalCopy {
  ArrayCells from;
  ArrayCells to;
  bool combines = false;
};

/// The ranks of a collective, as one of them sees it.
struct Participants {
  int size() const { return static_cast<int>(ranks->size()); }
  int rank_at(int64_t position) const { return (*ranks)[position]; }
  int own_rank() const { return rank_at(index); }

  std::shared_ptr<const std::vector<int>> ranks = nullptr;
  int index = 0;  ///< This rank's position in `ranks`.
  /// If other ranks reduce replicas of the same terms, these are the first of all such
  /// participants. Their hosts then decide the algorithm, so that all replicas add in the same
  /// order.
  std::shared_ptr<const std::vector<int>> first_replicas = nullptr;
};

/// Says how to read a plan's sends and receives.
///
/// In an all-gather or reduce-scatter, each participant has a *block*, which is a list of cells.
/// All blocks list equally many, and any may be empty.
enum class Pattern : uint8_t {
  /// The lists name every message, as `P2POps` describes. An all-to-all is of this kind.
  kSparse,
  /// The sends are this rank's block. The receives are all the blocks, in the participants' order.
  kAllGather,
  /// The sends are this rank's terms of all the blocks, and the receives are its own block.
  kReduceScatter,
  /// The one send is this rank's term, and the one receive is the result.
  kAllReduce,
  /// The root has one send. Each rank that wants the cells has one receive.
  kBroadcast,
};

/// One rank's part in a movement of data: what it sends to whom, and what it does with what it
/// receives. A plan is a value, with no memory or connection in it. The routes of `planner/` make
/// plans, and `execute` runs them.
struct CommPlan {
  /// Returns the adjoint, which runs on the gradients of the same arrays. It adds to the cells that
  /// this plan reads, or overwrites them if `is_one_to_one` is set or the plan is a collective. Any
  /// reduction in this plan has to be a sum, and it must not be a broadcast.
  CommPlan reversed() const;

  std::vector<Message> sends = {};
  std::vector<Message> receives = {};
  std::vector<LocalCopy> copies = {};
  Pattern pattern = Pattern::kSparse;
  ReduceOp op = ReduceOp::kSum;
  /// These two are only for collectives. `root` is a position among the participants.
  Participants participants = {};
  int root = 0;
  /// Roughly the most peers that any rank has, which decides the size of chunks. It is the same on
  /// all ranks, and 0 stands for the whole group.
  int most_peers = 0;
  /// Whether no cell is read twice, and no receive combines.
  bool is_one_to_one = false;
  /// Whether no rank has any message, so that the group is not involved. It is the same on all
  /// ranks.
  bool is_local = false;
};

/// Plans the reduction of every participant's cells `from` into its cells `to`.
CommPlan plan_all_reduce(Participants participants, ReduceOp op, const ArrayCells& from,
                         const ArrayCells& to);

/// Plans an all-gather from the one-dimensional array 0 into array 1, which has the participants'
/// blocks of these `lengths` one after another. Its reverse is a reduce-scatter.
CommPlan plan_flat_all_gather(Participants participants, std::span<const int64_t> lengths);

}  // namespace shardtensor::internal
