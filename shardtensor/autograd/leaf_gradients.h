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
  explicit LeafGradients(int64_t bucket_bytes) : bucket_bytes_(bucket_bytes) {}

  void add(const std::shared_ptr<Node>& leaf, ShardTensor gradient);
  void finish();

 private:
  using Buckets = std::list<GradientBucket>;

  void launch(Buckets::iterator bucket);
  /// Takes each bucket in flight one round further.
  void advance();

  int64_t bucket_bytes_;
  Buckets filling_;
  Buckets in_flight_;
  std::vector<LeafTerm> summed_;
};

}  // namespace shardtensor::internal
