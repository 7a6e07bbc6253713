#pragma once

#include <absl/container/inlined_vector.h>

#include <cstdint>

#include "shardtensor/base/util/hash.h"
#include "shardtensor/mesh/layout.h"

namespace shardtensor::internal {

/// All that a `RedistributionRoute` depends on. It is immutable and has no sizes, so tensors that
/// change size share one.
class PlanKey {
 public:
  /// One side of a move.
  struct Side {
    explicit Side(const Layout& layout)
        : topology(layout.topology()),
          placements(layout.placements().begin(), layout.placements().end()) {}

    friend bool operator==(const Side&, const Side&) = default;

    MeshTopology topology;
    absl::InlinedVector<Placement, 4> placements;  ///< In axis order, which is nesting order.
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
