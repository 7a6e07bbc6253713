#pragma once

namespace shardtensor::internal {

/// Whether this thread is running the function of a `local_map`, whose tensors are one rank's
/// parts.
inline bool& is_in_local_map() {
  thread_local bool is_inside = false;
  return is_inside;
}

}  // namespace shardtensor::internal
