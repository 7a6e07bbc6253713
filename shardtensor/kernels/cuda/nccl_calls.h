#pragma once

#include <string>

#include "shardtensor/base/gpu/driver.h"

namespace shardtensor::internal::cuda {

Nccl& nccl_calls();

/// Returns NCCL's version, as in "2.28.9".
std::string nccl_version();

}  // namespace shardtensor::internal::cuda
