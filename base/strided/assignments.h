#pragma once

#include <optional>
#include <vector>

#include "shardtensor/base/gpu/task_list.h"
#include "shardtensor/base/reduce_op.h"
#include "shardtensor/base/scalar.h"
#include "shardtensor/base/strided/region.h"

namespace shardtensor::internal {

/// This class batches many writes on one device. A GPU does them in one launch, plus one more for
/// each time that they overlap. They have been done, in the order given, once `finish` returns.
///
/// No write may touch a source. A fill may overlap earlier fills, and a combination may overlap any
/// earlier write.
class Assignments {
 public:
  /// Copies `from` to `to`, or combines it into `to` if `op` is given.
  void assign(const Region& to, const Region& from, std::optional<ReduceOp> op = {});
  void fill(const Region& to, const Scalar& value);
  void finish();

 private:
  // This class holds launches that run in order, with the regions that each writes.
  class LaunchSequence {
   public:
    cuda::TaskList& first();
    /// Returns the earliest launch that follows every launch which writes part of `target`.
    cuda::TaskList& next_for(const Region& target);
    void run();

   private:
    struct PendingLaunch {
      cuda::TaskList task_list;
      std::vector<Region> targets;
    };
    std::vector<PendingLaunch> launches_;
  };

  LaunchSequence overwriting_;
  LaunchSequence combining_;
};

}  // namespace shardtensor::internal
