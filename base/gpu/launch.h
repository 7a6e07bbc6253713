#pragma once

#include <vector>

#include "shardtensor/base/gpu/table.h"
#include "shardtensor/base/scalar.h"
#include "shardtensor/base/strided/region.h"
#include "shardtensor/base/strided/walk.h"

namespace shardtensor::internal::cuda {

/// The tasks of one launch of one kernel. No task writes what another touches. The regions are on
/// one GPU, and each operation means what its namesake for the CPU does.
class Launch {
 public:
  // For `kCopy`.
  void copy(const Region& to, const Region& from);
  void fill(const Region& to, const Scalar& value);

  void combine(ReduceOp op, const Region& to, const Region& from);
  void cast(const Region& to, const Region& from);

  const std::vector<Task>& tasks() const { return tasks_; }

  /// Puts it on the GPU's current stream, if it has any work.
  void run() const;

 private:
  void add_copy(const Region& to, Task task, Nest nest, int64_t from_step);
  void add(Kernel kernel, const Region& to, Task task, const Nest& nest);

  Kernel kernel_ = Kernel::kCopy;
  Device device_;
  std::vector<Task> tasks_;
  std::vector<Loop> loops_;
  uint32_t blocks_ = 0;
};

}  // namespace shardtensor::internal::cuda
