#pragma once

#include "shardtensor/kernels/portable/libraries.h"

namespace shardtensor::internal::cpu {

/// Returns linear algebra in plain loops, for where OpenBLAS cannot be used. Its results do not
/// depend on the number of threads.
Algebra& plain_algebra();

}  // namespace shardtensor::internal::cpu
