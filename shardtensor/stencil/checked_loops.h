#pragma once

#include <absl/container/inlined_vector.h>

#include <atomic>
#include <span>

#include "shardtensor/stencil/sweep.h"

namespace shardtensor::internal {

/// Runs a kernel's loops on rows of cells. It uses the unchecked ones only once a probe has proved
/// them safe, and turns a stray read into an error.
class CheckedLoops {
 public:
  /// The arguments outlive this object.
  CheckedLoops(const CellSpace& space, const CellKernel& kernel,
               std::span<const FieldMemory> memories, const RunningTotals& totals);

  /// Computes the rows, whose neighbours are filled. Several threads may call this at once. On the
  /// CPU it throws if a read strays. On a GPU, the next call that waits for that GPU does.
  void run(const Rows& rows);

 private:
  enum class Proof : uint8_t { kUntried, kSafe, kUnsafe };

  void run_checked(const Rows& rows, bool is_dry_run) const;
  bool is_proved_safe(const Rows& rows) const;

  const CellSpace& space_;
  const CellKernel& kernel_;
  const RunningTotals& totals_;
  absl::InlinedVector<Reach, 8> reaches_;
  std::atomic<Proof> proof_ = Proof::kUntried;
};

}  // namespace shardtensor::internal
