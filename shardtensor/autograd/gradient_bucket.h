#pragma once

#include <array>
#include <memory>
#include <optional>
#include <vector>

#include "shardtensor/base/util/hash.h"
#include "shardtensor/collectives/executor/executor.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/planner/routes/parameter_plans.h"

namespace shardtensor::internal {

/// A term that one backward pass adds to a gradient that is wanted.
struct LeafTerm {
  const ShardSpec& spec() const { return slot->spec; }

  std::shared_ptr<GradientSlot> slot;
  ShardTensor gradient;
  uint64_t lineage;
};

/// Gradients whose pending sums travel in one collective. All ranks make the same calls, and those
/// outside the mesh send nothing.
class GradientBucket {
 public:
  struct Route {
    friend bool operator==(const Route&, const Route&) = default;

    DeviceMesh mesh;
    BucketAxes axes;
    DType dtype;
  };

  /// Returns nothing unless the gradient lacks only some sums to have its leaf's spec.
  static std::optional<Route> route_for(const LeafTerm& term);

  explicit GradientBucket(Route route) : route_(std::move(route)) {}
  GradientBucket(const GradientBucket&) = delete;
  GradientBucket& operator=(const GradientBucket&) = delete;

  const Route& route() const { return route_; }
  /// Returns the size of the global tensors, which is the same on every rank.
  int64_t bytes() const { return bytes_; }

  void add(LeafTerm term);
  void start();
  /// Completes the round in flight, and starts the next if there is one.
  void advance();
  /// Whether a bucket that has started has its sums. Ranks that sum over different hosts may get
  /// there after different numbers of rounds.
  bool is_complete() const { return !pending_; }
  std::vector<LeafTerm> take_sums() { return std::move(terms_); }

 private:
  /// Appends this rank's terms of the sums that `rank` wants, and returns their number of elements.
  int64_t add_parts_for(int rank, std::vector<Tensor>& parts) const;
  void unpack_sums();

  Route route_;
  std::vector<LeafTerm> terms_;
  int64_t bytes_ = 0;
  Fingerprint specs_;
  Hash lineage_;
  std::array<Tensor, 3> arrays_;  // `BucketArray` names these.
  std::optional<PendingPlan> pending_;
};

}  // namespace shardtensor::internal
