#pragma once

#include <cstdint>
#include <optional>
#include <vector>

#include "shardtensor/mesh/layout.h"
#include "shardtensor/planner/routes/plan_key.h"

namespace shardtensor::internal {

/// A box of the global tensor going to, or coming from, a world rank, perhaps the rank itself.
struct Message {
  int peer = 0;
  Box box = {};
  /// For a receive: a further term of a reduction, after the one that overwrote the box.
  bool combines = false;
};

struct Round {
  std::vector<Message> sends;
  std::vector<Message> receives;
};

/// One rank's part in a move.
struct BoundPlan {
  /// From sources to targets.
  Round transfer_round;
  /// Among the replicas of a reduced target, each of which has fetched only a share.
  Round all_gather_round;
  /// Whether any rank has a `all_gather_round`.
  bool has_all_gather_round = false;
  /// Whether any rank might send to another.
  bool communicates = true;
  /// The target is Partial, and what this rank does not fetch is the reduction's identity.
  bool starts_as_identity = false;
};

/// The route from one set of placements to another, whatever the sizes.
///
/// A target rank fetches its box from the ranks that hold it: from itself or its nearest replica
/// where it can, and from every term of a Partial source, which it reduces as they arrive. Nothing
/// passes through an intermediate tensor. Replicas of a large reduced target divide that work and
/// then exchange the results, so Partial to Replicate is a reduce-scatter and an all-gather.
class RedistributionRoute {
 public:
  explicit RedistributionRoute(const PlanKey& key);

  /// The reduction that the move carries out, if any, and the source axes that it runs over.
  std::optional<ReduceOp> reduction() const { return reduction_; }
  std::vector<int> reduced_axes() const;

  /// The layouts match the key, and each other's shape. Takes time in proportion to the rank's
  /// peers or, from replicas to another mesh, to the ranks that want its box.
  BoundPlan bind(const Layout& source, const Layout& target, int rank) const;

 private:
  class Binding;

  /// Where along a source axis a target rank fetches from.
  enum class Fetch : uint8_t {
    kOwners,    ///< Wherever the cuts put the data.
    kOwnPlace,  ///< At its own coordinate; the meshes are the same.
    kReplica,   ///< From one replica, on another mesh.
    kAllTerms,
  };

  /// A target axis whose replicas divide a reduction.
  struct Split {
    int axis;
    std::optional<int> dim;  ///< The best to cut along, if the source says.
  };

  std::vector<Fetch> fetch_;      // By source axis.
  std::vector<int> leader_axes_;  // Partial target axes on which only coordinate 0 fetches.
  std::vector<Split> splits_;
  std::optional<ReduceOp> reduction_;
  int64_t terms_ = 1;
  int64_t sharers_ = 1;
  bool is_local_ = false;
};

}  // namespace shardtensor::internal
