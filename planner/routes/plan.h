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
  /// Whether a receive is a further term of a reduction, which follows the term that overwrote the
  /// box.
  bool combines = false;
};

struct Round {
  std::vector<Message> sends;
  std::vector<Message> receives;
};

/// One rank's part in a redistribution.
struct BoundPlan {
  /// The messages from the source's ranks to the target's.
  Round transfer_round;
  /// The messages among the replicas of a reduced target, each of which has fetched only a share.
  Round all_gather_round;
  /// Whether any rank has an `all_gather_round`.
  bool has_all_gather_round = false;
  /// Whether any rank might send to another.
  bool communicates = true;
  /// Whether the target is Partial and this rank fetches only some of its box. The rest has to be
  /// the reduction's identity.
  bool starts_as_identity = false;
};

/// The route from one set of placements to another, whatever the sizes.
///
/// A target rank fetches its box from the ranks that hold it. It uses itself or its nearest replica
/// where it can. From a Partial source it fetches every term, and reduces them as they arrive.
/// Nothing passes through an intermediate tensor. The replicas of a large reduced target divide
/// that work and then exchange the results, so Partial to Replicate is a reduce-scatter and an
/// all-gather.
class RedistributionRoute {
 public:
  explicit RedistributionRoute(const PlanKey& key);

  /// These return the reduction that the redistribution performs, if any, and the source axes that
  /// it runs over.
  std::optional<ReduceOp> reduction() const { return reduction_; }
  std::vector<int> reduced_axes() const;

  /// Works out the messages of `rank`. The layouts have to match the key, and have the same shape.
  /// The time taken is proportional to the number of the rank's peers or, from replicas to another
  /// mesh, of the ranks that want its box.
  BoundPlan bind(const Layout& source, const Layout& target, int rank) const;

 private:
  class Binding;

  /// Where along a source axis a target rank fetches from.
  enum class Fetch : uint8_t {
    kOwners,    ///< It fetches from wherever the cuts put the data.
    kOwnPlace,  ///< It fetches at its own coordinate; the meshes are the same.
    kReplica,   ///< It fetches from one replica, on another mesh.
    kAllTerms,
  };

  /// A target axis whose replicas divide a reduction.
  struct Split {
    int axis;
    std::optional<int> dim;  ///< The best dimension to cut along, if the source suggests one.
  };

  std::vector<Fetch> fetch_;      // This has one entry per source axis.
  std::vector<int> leader_axes_;  // The Partial target axes on which only coordinate 0 fetches.
  std::vector<Split> splits_;
  std::optional<ReduceOp> reduction_;
  int64_t terms_ = 1;
  int64_t sharers_ = 1;
  bool is_local_ = false;
};

}  // namespace shardtensor::internal
