#pragma once

#include <chrono>

namespace shardtensor::internal {

using Seconds = std::chrono::duration<double>;

/// SHARDTENSOR_TIMEOUT if it is set, and else `timeout`. Throws if it is not a positive number.
Seconds overridden(Seconds timeout);

}  // namespace shardtensor::internal
