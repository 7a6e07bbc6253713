#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "shardtensor/base/util/lru_cache.h"
#include "shardtensor/collectives/executor/bound_plan.h"
#include "shardtensor/core/kept_copies.h"
#include "shardtensor/core/redistribution.h"

namespace shardtensor::internal {

/// This rank's part in a redistribution between two layouts, ready to run on shards of certain
/// dtypes and strides.
class BoundRedistribution {
 public:
  /// These are the rank's shards of the source and the target. One that it lacks is left empty.
  using Shards = std::array<Region, 2>;

  BoundRedistribution(const MeshState& mesh, const Network& network, const Layout& source,
                      const Layout& target, const Shards& shards, DType dtype);

  /// Whether this would be the same for these arguments.
  bool suits(const Network& network, const Layout& source, const Layout& target,
             const Shards& shards, DType dtype) const;

  /// If this is set, the redistribution is two others, to this layout and from it, and has no plan.
  std::shared_ptr<const Layout> intermediate;
  std::optional<BoundPlan> plan;
  bool starts_as_identity = false;  ///< This is as in `RedistributionPlan`.
  ReduceOp reduction = ReduceOp::kSum;

 private:
  const Network* network_;
  Layout source_;
  Layout target_;
  Shape source_strides_;
  Shape target_strides_;
  DType dtype_;
};

/// What a mesh keeps of its last few redistributions, since working those out again would be most
/// of the cost of a small one.
class RedistributionCache {
 public:
  static RedistributionCache& of(const MeshState& mesh);

  /// Returns `source.with_placements(operation, placements)`.
  const std::shared_ptr<const Layout>& with_placements(const char* operation, const Layout& source,
                                                       const std::vector<Placement>& placements);
  /// The result is valid until the next call.
  BoundRedistribution& bind(const MeshState& mesh, const Network& network, const Layout& source,
                            const Layout& target, const BoundRedistribution::Shards& shards,
                            DType dtype);

  KeptCopies& kept_copies() { return kept_copies_; }

 private:
  struct Replacement {
    Layout source;
    std::vector<Placement> placements;
    std::shared_ptr<const Layout> target;
  };

  static constexpr size_t kKept = 16;

  LruList<Replacement> replacements_{kKept};
  LruList<BoundRedistribution> moves_{kKept};
  // Of the moves that have too many transfers to keep several, only the latest is kept.
  LruList<BoundRedistribution> wide_moves_{1};
  KeptCopies kept_copies_;
};

}  // namespace shardtensor::internal
