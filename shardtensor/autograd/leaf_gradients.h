#pragma once

#include <list>
#include <memory>
#include <utility>
#include <vector>

#include "shardtensor/autograd/gradient_bucket.h"
#include "shardtensor/core/graph.h"

namespace shardtensor::internal {

/// Takes the leaves' gradients as `backward` completes them, and sums the pending ones over the
/// ranks meanwhile. No leaf changes before `finish`, so an error on the way leaves them as they
/// were.
class LeafGradients {
 public:
  /// Gradients that are to be differentiated are summed by operators, and not in buckets.
  LeafGradients(const BackwardOptions& options, bool is_differentiated)
      : bucket_bytes_(options.bucket_bytes),
        synchronizes_(options.sync_gradients),
        is_differentiated_(is_differentiated) {}
  LeafGradients(const LeafGradients&) = delete;
  LeafGradients& operator=(const LeafGradients&) = delete;
  ~LeafGradients();

  void add(const std::shared_ptr<GradientSlot>& slot, ShardTensor gradient);
  void finish();

 private:
  using Buckets = std::list<GradientBucket>;

  /// Takes the terms that earlier passes have left in the slot of `term`, to be summed with it.
  void take_unsummed(LeafTerm& term);
  void enqueue(LeafTerm term);
  void launch(Buckets::iterator bucket);
  /// Takes each bucket in flight one round further.
  void advance();
  void complete_buckets();

  int64_t bucket_bytes_;
  bool synchronizes_;
  bool is_differentiated_;
  Buckets filling_;
  Buckets in_flight_;
  std::vector<LeafTerm> summed_;
  /// These terms stay unsummed, because the pass does not synchronise.
  std::vector<LeafTerm> unsummed_;
  /// These unsummed terms were taken from their slots, and go back there if the pass fails.
  std::vector<std::pair<std::shared_ptr<GradientSlot>, std::vector<ShardTensor>>> taken_;
};

}  // namespace shardtensor::internal
