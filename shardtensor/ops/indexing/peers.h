#pragma once

// This file serves operators whose messages depend on values. All of it runs inside an
// `OperatorCall`.

#include <optional>
#include <span>
#include <vector>

#include "shardtensor/base/util/fingerprint.h"
#include "shardtensor/collectives/executor/executor.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/mesh/layout.h"
#include "shardtensor/planner/routes/row_plan.h"

namespace shardtensor::internal {

/// The ranks along some axes from this one, in row-major order. This rank is a member. Exchanges
/// are collective over the mesh.
class Peers {
 public:
  /// Rows that are in order of their peers. Both are on the CPU, or on the mesh's device.
  struct RowBuffers {
    Tensor outgoing;
    Tensor incoming;
  };

  Peers(DeviceMesh mesh, const std::vector<int>& axes, const Fingerprint& specs);

  int64_t size() const { return std::ssize(ranks_); }
  /// Returns this rank's position among the peers.
  int64_t own() const { return own_; }
  /// Returns the peers' world ranks.
  const std::vector<int>& ranks() const { return ranks_; }

  /// Returns where the rows that the peers have for this rank will begin. Of n peers, a rank talks
  /// to about 2 log2(n), and only counts that are not 0 travel.
  Starts incoming_for(const Starts& sent) const;
  /// Exchanges the rows of all the buffers in one round. `traffic()` does not count metadata.
  void exchange(std::span<const RowBuffers> row_buffers, const Starts& sent, const Starts& received,
                int dim = 0, bool is_metadata = false) const;

  /// Returns `CommPlan::most_peers` for plans in which this rank has so many `streams`.
  int most_peers(int64_t streams) const;
  /// These two run a plan that was made with `ranks()`, or start it in `pending`.
  void run(const CommPlan& plan, Arrays arrays, bool is_metadata = false) const;
  void start(std::optional<PendingPlan>& pending, const CommPlan& plan, Arrays arrays) const;

 private:
  ProcessGroup& group_for(Arrays arrays) const;
  /// Sends `outgoing` to the peer `distance` places on, and fills `incoming` from the one as far
  /// back.
  void shift(int64_t distance, const Tensor& outgoing, const Tensor& incoming) const;

  DeviceMesh mesh_;
  Fingerprint specs_;
  std::vector<int> ranks_;
  int64_t own_;
};

/// Returns the largest `value` among the members of a group on the CPU. Collective.
int64_t largest_among(ProcessGroup& group, int64_t value);

/// Returns, for each piece of `dim`, the value of a rank that has it. Collective over the mesh's
/// metadata group, so that ranks outside the mesh learn them too.
template <typename T>
std::vector<T> gather_by_piece(const ShardSpec& spec, int dim, const T& own) {
  const MeshState& mesh = spec.mesh().state();
  ProcessGroup& metadata_group = mesh.require_metadata_group(operation());
  std::vector<T> by_piece(spec.layout().pieces(dim), own);
  if (by_piece.size() == 1 && metadata_group.size() == mesh.topology.size()) return by_piece;
  const std::vector<T> values = gather_values(metadata_group, operation(), own);
  for (int member = 0; member < metadata_group.size(); ++member) {
    if (const auto place = mesh.topology.coordinate_of(metadata_group.ranks()[member]))
      by_piece[spec.layout().piece_at(dim, *place)] = values[member];
  }
  return by_piece;
}

}  // namespace shardtensor::internal
