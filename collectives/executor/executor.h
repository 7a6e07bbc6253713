#pragma once

// The executor runs plans. It is the only code that signs a group's calls and hands it transfers.
// Running a plan is collective over the whole group: a member with no part in it runs an empty
// plan.

#include <absl/functional/function_ref.h>

#include <memory>
#include <optional>
#include <span>
#include <string>

#include "shardtensor/base/export.h"
#include "shardtensor/collectives/executor/bound_plan.h"
#include "shardtensor/collectives/process_group.h"

namespace shardtensor::internal {

/// A function that describes this rank's arguments. Ranks compare only hashes, so if they disagree,
/// each adds its description to the error.
using Describe = std::optional<absl::FunctionRef<std::string()>>;

/// Runs a plan to its end. The arrays are on the group's device.
SHARDTENSOR_EXPORT void execute(ProcessGroup& group, const Signature& signature,
                                const CommPlan& plan, Arrays arrays, const Describe& describe = {});
void execute(ProcessGroup& group, const Signature& signature, BoundPlan& plan, Arrays arrays,
             const Describe& describe = {});

/// Runs a plan that `is_local`, which needs no group.
void execute_locally(BoundPlan& plan, Arrays arrays);

/// A plan that has started. Its arrays are in use until it is complete or destroyed.
///
/// All members start their plans, and advance them, at the same points among their other calls.
class PendingPlan {
 public:
  /// A sparse plan with the arrays that it runs on.
  struct Part {
    const CommPlan* plan;
    Arrays arrays;
  };

  /// When the cells that a rank sends are read.
  enum class Reads : uint8_t { kUntilComplete, kAtStart };

  PendingPlan(ProcessGroup& group, const Signature& signature, const CommPlan& plan, Arrays arrays)
      : PendingPlan(group, signature, {&plan, 1}, arrays) {}
  /// Starts plans that run one after another, as one call. Ranks that talk to each other in one
  /// stage must have had equally many rounds in those before it.
  PendingPlan(ProcessGroup& group, const Signature& signature, std::span<const CommPlan> stages,
              Arrays arrays);
  /// Starts several sparse plans as one round, with one message for each peer.
  PendingPlan(ProcessGroup& group, const Signature& signature, std::span<const Part> parts,
              Reads reads = Reads::kUntilComplete, const Describe& describe = {});
  PendingPlan(const PendingPlan&) = delete;
  PendingPlan& operator=(const PendingPlan&) = delete;
  /// Waits for the round in flight, and starts no other. A failure is left for the group's next
  /// call to report.
  ~PendingPlan();

  /// Completes the round in flight and starts the next. Returns true if there is none.
  bool advance();
  /// Completes the plan.
  void wait(const Describe& describe = {});

 private:
  explicit PendingPlan(ProcessGroup& group) : group_(group) {}

  void start_next_round();

  ProcessGroup& group_;
  std::optional<ProcessGroup::Request> request_;
  std::shared_ptr<Storage> scratch_;
  // The remaining members are unused if sparse parts have started as one round.
  SignedCall call_;
  std::optional<BoundPlan> bound_;
  size_t next_round_ = 0;
};

}  // namespace shardtensor::internal
