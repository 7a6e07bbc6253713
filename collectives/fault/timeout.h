#pragma once

#include <chrono>

namespace shardtensor::internal {

using Seconds = std::chrono::duration<double>;

/// Returns SHARDTENSOR_TIMEOUT if it is set, and otherwise `timeout`. Throws if the variable is not
/// a positive number.
Seconds effective_timeout(Seconds timeout);

}  // namespace shardtensor::internal
