#pragma once

#include <memory>
#include <optional>

#include "shardtensor/base/recent.h"
#include "shardtensor/collectives/batch.h"
#include "shardtensor/core/move.h"
#include "shardtensor/planner/plan.h"

namespace shardtensor::internal {

/// This rank's transfers in a move.
class BoundMove {
 public:
  BoundMove(const MeshState& mesh, Placed source, Placed target);

  /// Whether it would be the same for these ends, but for where their elements are.
  bool suits(Placed source, Placed target) const;
  /// Makes the transfers refer to ends that it `suits`.
  void aim_at(Placed source, Placed target);

  Batch fetch;
  Batch spread;
  // As in `BoundPlan`.
  bool has_spread;
  bool communicates;
  bool starts_as_identity;
  ReduceOp reduction;

 private:
  struct End {
    End(Placed placed, int rank);
    bool suits(Placed placed) const;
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
class RecentMoves {
 public:
  static RecentMoves& of(const MeshState& mesh);

  /// `source.with_placements`.
  const std::shared_ptr<const Layout>& with_placements(const char* operation, const Layout& source,
                                                       const std::vector<Placement>& placements);
  /// Valid until the next call.
  const BoundMove& bind(const MeshState& mesh, Placed source, Placed target);

 private:
  struct Replacement {
    Layout source;
    std::vector<Placement> placements;
    std::shared_ptr<const Layout> target;
  };

  static constexpr size_t kKept = 16;

  RecentList<Replacement> replacements_{kKept};
  RecentList<BoundMove> moves_{kKept};
  // One with too many transfers to keep several of.
  std::optional<BoundMove> wide_move_;
};

}  // namespace shardtensor::internal
