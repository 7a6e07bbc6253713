#pragma once

#include <optional>
#include <span>
#include <vector>

#include "shardtensor/base/memory/storage.h"
#include "shardtensor/collectives/algorithms/selector.h"
#include "shardtensor/collectives/p2p/p2p_ops.h"

namespace shardtensor::internal {

/// A plan whose algorithm is chosen, and whose cells are turned into regions. Working those out is
/// most of the cost of a small plan, so a caller that repeats one keeps it in this form. It can run
/// on any arrays with the dtypes, strides and device of those that it was made for.
class BoundPlan {
 public:
  struct Copy {
    Region from;
    Region to;
    std::optional<ReduceOp> combine;
  };

  /// This is a `Round` in terms of regions.
  struct BoundRound {
    std::vector<Copy> copies;
    P2POps ops;
    std::optional<NativeCollective> native;
    bool runs_on;
  };

  BoundPlan(const CommPlan& plan, const Network& network, Arrays arrays)
      : BoundPlan({&plan, 1}, network, arrays) {}
  /// Binds plans that run one after another, as one call.
  BoundPlan(std::span<const CommPlan> stages, const Network& network, Arrays arrays);
  BoundPlan(BoundPlan&&) = default;
  BoundPlan& operator=(BoundPlan&&) = default;

  /// Makes the regions refer to `arrays`, and to `scratch`, which has `scratch_bytes()` or is null
  /// if that is 0.
  void aim_at(Arrays arrays, const Storage* scratch);

  const std::vector<BoundRound>& rounds() const { return rounds_; }
  int64_t scratch_bytes() const { return scratch_bytes_; }
  bool is_local() const { return is_local_; }
  size_t region_count() const { return addresses_.size(); }

 private:
  static constexpr int kScratch = -1;

  /// Where one of the rounds' regions starts.
  struct Address {
    Region* region;
    int array;
    int64_t offset;
  };

  void add_rounds(const Schedule& schedule);
  void bind(const Schedule& schedule, const ArrayCells& cells, Region& region);

  std::vector<BoundRound> rounds_;
  std::vector<Address> addresses_;
  int64_t scratch_bytes_ = 0;
  bool is_local_;
};

}  // namespace shardtensor::internal
