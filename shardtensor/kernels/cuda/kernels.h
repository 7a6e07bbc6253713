#pragma once

#include "shardtensor/base/gpu/kernel.h"

namespace shardtensor::internal::cuda {

/// Returns the address by which `cudaLaunchKernel` knows a kernel.
const void* entry_of(Kernel kernel);

}  // namespace shardtensor::internal::cuda
