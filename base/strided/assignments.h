#pragma once

#include <optional>
#include <vector>

#include "shardtensor/base/gpu/launch.h"
#include "shardtensor/base/reduce_op.h"
#include "shardtensor/base/scalar.h"
#include "shardtensor/base/strided/region.h"

namespace shardtensor::internal {

/// Many writes on one device, which a GPU does in one launch, or in one more for each time that
/// they overlap. They are done, in the order given, once `finish` has returned.
///
/// No write touches a source. A fill may overlap earlier fills, and a combination anything earlier.
class Assignments {
 public:
  /// Copies, or with `op` combines.
  void assign(const Region& to, const Region& from, std::optional<ReduceOp> op = {});
  void fill(const Region& to, const Scalar& value);
  void finish();

 private:
  // Launches that follow each other, and what each writes.
  class Waves {
   public:
    cuda::Launch& first();
    /// The earliest that comes after all that write some of `target`.
    cuda::Launch& next_for(const Region& target);
    void run();

   private:
    struct Wave {
      cuda::Launch launch;
      std::vector<Region> targets;
    };
    std::vector<Wave> waves_;
  };

  Waves overwriting_;
  Waves combining_;
};

}  // namespace shardtensor::internal
