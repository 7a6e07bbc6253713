#pragma once

#include "shardtensor/base/gpu/table.h"
#include "shardtensor/kernels/portable/jobs.h"
#include "shardtensor/kernels/portable/work.h"

namespace shardtensor::internal::cuda {

/// What `cudaLaunchKernel` takes for a kernel, whose one parameter is a `Table`.
const void* entry_of(Kernel kernel);
/// Likewise, with a `KernelArgs`.
const void* entry_of(WorkKernel kernel);
/// Likewise, with `Jobs`.
const void* entry_of(JobKernel kernel);

}  // namespace shardtensor::internal::cuda
