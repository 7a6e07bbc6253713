#pragma once

#include <memory>
#include <optional>
#include <vector>

#include "shardtensor/base/util/hash.h"
#include "shardtensor/collectives/process_group.h"
#include "shardtensor/core/graph.h"

namespace shardtensor::internal {

/// What one backward pass adds to a gradient that is wanted.
struct LeafTerm {
  const ShardSpec& spec() const { return slot->spec; }

  std::shared_ptr<GradientSlot> slot;
  ShardTensor gradient;
  uint64_t lineage;
};

/// Pending sums that travel as one. All ranks make the same calls, and those outside the mesh send
/// nothing. Terms are added in the order of the ranks, so replicas get the same bits.
class GradientBucket {
 public:
  struct Route {
    friend bool operator==(const Route&, const Route&) = default;

    DeviceMesh mesh;
    /// Those to sum over.
    std::vector<int> axes;
    DType dtype;
    /// Whether the ranks along them all need the same sums.
    bool is_replicated;
  };

  /// None unless sums are all that parts the gradient from its leaf's spec.
  static std::optional<Route> route_for(const LeafTerm& term);

  explicit GradientBucket(Route route) : route_(std::move(route)) {}
  GradientBucket(const GradientBucket&) = delete;
  GradientBucket& operator=(const GradientBucket&) = delete;
  ~GradientBucket();

  const Route& route() const { return route_; }
  /// Of the global tensors, and so the same on every rank.
  int64_t bytes() const { return bytes_; }

  void add(LeafTerm term);
  void start();
  /// Waits for the round in flight. After the last, it appends the sums and returns true.
  bool advance(std::vector<LeafTerm>& summed);

 private:
  Tensor packed_for(int rank) const;
  Region share_of(const Tensor& flat, size_t peer) const;
  void begin_round(const P2POps& ops);

  Route route_;
  std::vector<LeafTerm> terms_;
  int64_t bytes_ = 0;
  Fingerprint specs_;
  Hash lineage_;
  std::vector<int> peers_;
  /// Whether each peer sums a share, and a second round has yet to spread those.
  bool is_in_shares_ = false;
  std::vector<Tensor> outgoing_;
  Tensor sums_;
  std::optional<ProcessGroup::Request> request_;
};

}  // namespace shardtensor::internal
