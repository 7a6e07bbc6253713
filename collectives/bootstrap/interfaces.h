#pragma once

#include <string>
#include <vector>

namespace shardtensor::internal {

struct Interface {
  std::string name;
  std::string address;
  bool is_loopback;
};

/// Returns the addresses of the network interfaces that are up, IPv4 first.
std::vector<Interface> interfaces();
/// Returns a text such as "lo (127.0.0.1), eth0 (10.0.0.1)".
std::string to_string(const std::vector<Interface>& list);

/// Returns the numeric address for Gloo to listen on. In order of preference, it is that of the
/// interface `chosen`, that of the one in GLOO_SOCKET_IFNAME, loopback if the whole job is on one
/// host, or one that other hosts can reach. Either setting may list several interfaces, separated
/// by commas, and the first that this host has is used.
std::string listening_address(const char* operation, bool is_one_host,
                              const std::string& chosen = {});

}  // namespace shardtensor::internal
