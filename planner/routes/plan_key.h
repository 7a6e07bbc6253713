#pragma once

#include <absl/container/inlined_vector.h>

#include <cstdint>

#include "shardtensor/base/util/hash.h"
#include "shardtensor/mesh/layout.h"

namespace shardtensor::internal {

/// All that a `RedistributionRoute` depends on. A key is immutable and has no sizes, so a tensor
/// that changes size keeps its key.
class PlanKey {
 public:
  /// The source or the target of a redistribution.
  struct Side {
    explicit Side(const Layout& layout)
        : topology(layout.topology()),
          placements(layout.placements().begin(), layout.placements().end()) {}

    friend bool operator==(const Side&, const Side&) = default;

    MeshTopology topology;
    /// These are in the order of the axes, which is the order in which cuts nest.
    absl::InlinedVector<Placement, 4> placements;
  };

  PlanKey(const Layout& source, const Layout& target)
      : source_(source), target_(target), ndim_(source.ndim()) {
    Hash hash = Hash().add(ndim_);
    for (const Layout* layout : {&source, &target}) {
      hash.add(layout->topology().hash()).add(hash_placements(layout->placements()));
    }
    hash_ = hash.value();
  }

  const Side& source() const { return source_; }
  const Side& target() const { return target_; }
  uint64_t hash() const { return hash_; }

  friend bool operator==(const PlanKey&, const PlanKey&) = default;

 private:
  uint64_t hash_ = 0;
  Side source_;
  Side target_;
  int ndim_;
};

}  // namespace shardtensor::internal
