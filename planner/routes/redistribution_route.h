#pragma once

#include <cstdint>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "shardtensor/base/comm_plan.h"
#include "shardtensor/mesh/layout.h"
#include "shardtensor/planner/routes/plan_key.h"

namespace shardtensor::internal {

/// Returns how many terms make up each element under `layout`, which is 1 unless it is `Partial`.
int64_t pending_terms(const Layout& layout);

/// Returns the dtype in which a redistribution's elements travel. That is float32 for halves that
/// would otherwise be rounded more than once.
DType carrying_dtype(DType dtype, const Layout& source, const Layout& target);

/// One rank's part in a redistribution.
struct RedistributionPlan {
  /// The plan's arrays are the rank's shards of the source and of the target.
  enum Array : uint8_t { kSource, kTarget };

  CommPlan plan;
  /// Whether the target is Partial and this rank fetches only some of its box. The rest has to be
  /// the reduction's identity.
  bool starts_as_identity = false;
};

/// The route from one set of placements to another, whatever the sizes. Thread-safe.
///
/// A move that is an all-gather, a reduce-scatter or an all-reduce along some axes, or a broadcast,
/// is planned as that collective. In any other, a target rank fetches its box from the ranks that
/// hold it. It uses itself or its nearest replica where it can, and reduces the terms of a Partial
/// source as they arrive.
class RedistributionRoute {
 public:
  explicit RedistributionRoute(const PlanKey& key);

  /// Returns the reduction that the redistribution performs, if any.
  std::optional<ReduceOp> reduction() const { return reduction_; }

  // In the next two functions, the layouts have to match the key, and have the same shape.

  /// Returns a layout to pass through, if a collective to there and a second move from there are
  /// cheaper than one move. It has the source's topology.
  std::optional<Layout> intermediate(const Layout& source, const Layout& target,
                                     int64_t item_bytes) const;

  /// Works out the plan of `rank`. The time taken is proportional to the number of the rank's peers
  /// or, from replicas to another mesh, of the ranks that want its box.
  RedistributionPlan bind(const Layout& source, const Layout& target, int rank) const;

 private:
  class SparseBinding;

  /// Where along a source axis a target rank fetches from.
  enum class Fetch : uint8_t {
    kOwners,    ///< It fetches from wherever the cuts put the data.
    kOwnPlace,  ///< It fetches at its own coordinate; the meshes are the same.
    kReplica,   ///< It fetches from one replica, on another mesh.
    kAllTerms,
  };

  void find_pattern(const PlanKey& key);
  /// Returns `pattern_` if the cuts allow it.
  Pattern pattern_for(const Layout& source, const Layout& target) const;
  Participants participants_at(const MeshTopology& topology, const Coordinate& place) const;
  CommPlan plan_along_axes(const Layout& source, const Layout& target,
                           const Coordinate& place) const;
  CommPlan plan_broadcast(const Layout& source, const Layout& target, int rank) const;

  std::vector<Fetch> fetch_;      // This has one entry per source axis.
  std::vector<int> leader_axes_;  // On these Partial target axes, only coordinate 0 fetches.
  std::optional<ReduceOp> reduction_;
  int64_t terms_ = 1;
  int64_t new_replicas_ = 1;  // How many target ranks want the same cells from the same ranks.
  bool is_local_ = false;

  Pattern pattern_ = Pattern::kSparse;
  std::vector<int> pattern_axes_;
  std::vector<int> replica_axes_;  // Along these, ranks reduce the same terms into the same cells.
  // These are the participants of the collectives so far, by their first ranks.
  mutable std::map<int, std::shared_ptr<const std::vector<int>>> sections_;
  mutable std::mutex mutex_;
};

}  // namespace shardtensor::internal
