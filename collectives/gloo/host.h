#pragma once

#include <string>

namespace shardtensor::internal {

/// A text that two processes share just if they can reach each other over loopback.
std::string host_identity();

/// The numeric address for Gloo to listen on: that of GLOO_SOCKET_IFNAME if set, else loopback if
/// the whole job is on one host, else one that other hosts can reach.
std::string listening_address(const char* operation, bool is_one_host);

}  // namespace shardtensor::internal
