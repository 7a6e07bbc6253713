#pragma once

#include <absl/functional/function_ref.h>
#include <sched.h>

#include "shardtensor/base/export.h"

namespace shardtensor::internal {

/// Returns the cores that the calling thread may run on.
cpu_set_t cores_of_thread();

/// Returns the cores that this rank's threads may run on. These are more than the calling thread's
/// under `OMP_PROC_BIND`, for which OpenMP binds the main thread to one of them.
cpu_set_t cores_of_rank();

/// Lets the calling thread run on `cores` during `fn`. Threads that `fn` starts keep those cores.
void run_on_cores(const cpu_set_t& cores, absl::FunctionRef<void()> fn);

/// Calls `fn` so that the threads that it starts may run on all of this rank's cores.
SHARDTENSOR_EXPORT void start_unbound_threads(absl::FunctionRef<void()> fn);

}  // namespace shardtensor::internal
