#pragma once

#include <string>

namespace shardtensor::internal {

std::string host_name();

/// Returns a text that is equal in two processes exactly if they can reach each other over
/// loopback. Such processes are on the same *host*.
std::string host_identity();

}  // namespace shardtensor::internal
