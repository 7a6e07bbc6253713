#pragma once

#include <absl/container/inlined_vector.h>

#include <optional>

#include "shardtensor/stencil/operands.h"

namespace shardtensor::internal {

/// Runs a stencil's loops over boxes of this rank's cells. It uses the unchecked ones only once a
/// probe has proved them safe, and turns a stray read into an error.
class CheckedSweep {
 public:
  /// The inputs are under the spec of `out`, and outlive this object.
  CheckedSweep(const ShardTensor& out, const KernelInputs& inputs, RowKernel kernel);

  /// Sets the output within `box`, whose neighbours are filled. On the CPU it throws if a read
  /// strays. On a GPU, the next call that waits for that GPU does.
  void compute(const Box& box);

 private:
  void run_on_cpu(const Rows& rows);
  void run_checked(const Rows& rows) const;
  bool is_proved_safe(const Rows& rows) const;

  const KernelInputs& inputs_;
  RowKernel kernel_;
  Locals locals_;
  absl::InlinedVector<Reach, 8> reaches_;
  /// This is unset until the first cell has been probed.
  std::optional<bool> is_safe_;
};

}  // namespace shardtensor::internal
