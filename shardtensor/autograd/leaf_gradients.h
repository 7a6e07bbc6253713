#pragma once

#include <list>
#include <memory>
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
  LeafGradients(int64_t bucket_bytes, bool is_differentiated)
      : bucket_bytes_(bucket_bytes), is_differentiated_(is_differentiated) {}

  void add(const std::shared_ptr<GradientSlot>& slot, ShardTensor gradient);
  void finish();

 private:
  using Buckets = std::list<GradientBucket>;

  void launch(Buckets::iterator bucket);
  /// Takes each bucket in flight one round further.
  void advance();

  int64_t bucket_bytes_;
  bool is_differentiated_;
  Buckets filling_;
  Buckets in_flight_;
  std::vector<LeafTerm> summed_;
};

}  // namespace shardtensor::internal
