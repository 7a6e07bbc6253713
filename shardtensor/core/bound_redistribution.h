#pragma once

#include <memory>
#include <optional>

#include "shardtensor/base/util/lru_cache.h"
#include "shardtensor/collectives/p2p/p2p_ops.h"
#include "shardtensor/core/redistribution.h"
#include "shardtensor/planner/routes/plan.h"

namespace shardtensor::internal {

/// This rank's transfers in a move.
class BoundRedistribution {
 public:
  BoundRedistribution(const MeshState& mesh, ShardView source, ShardView target);

  /// Whether it would be the same for these ends, but for where their elements are.
  bool suits(ShardView source, ShardView target) const;
  /// Makes the transfers refer to ends that it `suits`.
  void aim_at(ShardView source, ShardView target);

  P2POps transfer_round;
  P2POps all_gather_round;
  // As in `BoundPlan`.
  bool has_all_gather_round;
  bool communicates;
  bool starts_as_identity;
  ReduceOp reduction;

 private:
  struct End {
    End(ShardView placed, int rank);
    bool suits(ShardView placed) const;
    Region at(const Box& box) const { return region.subregion(relative_to(box, origin)); }

    Layout layout;
    bool is_held = false;
    Shape origin;
    Region region;
  };

  End source_;
  End target_;
};

/// What a mesh keeps of its last few moves, since working those out again would be most of the
/// cost of a small one.
class RedistributionCache {
 public:
  static RedistributionCache& of(const MeshState& mesh);

  /// `source.with_placements`.
  const std::shared_ptr<const Layout>& with_placements(const char* operation, const Layout& source,
                                                       const std::vector<Placement>& placements);
  /// Valid until the next call.
  const BoundRedistribution& bind(const MeshState& mesh, ShardView source, ShardView target);

 private:
  struct Replacement {
    Layout source;
    std::vector<Placement> placements;
    std::shared_ptr<const Layout> target;
  };

  static constexpr size_t kKept = 16;

  LruList<Replacement> replacements_{kKept};
  LruList<BoundRedistribution> moves_{kKept};
  // One with too many transfers to keep several of.
  std::optional<BoundRedistribution> wide_move_;
};

}  // namespace shardtensor::internal
