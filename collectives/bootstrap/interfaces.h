#pragma once

#include <string>
#include <vector>

namespace shardtensor::internal {

struct Interface {
  std::string name;
  std::string address;
  bool is_loopback;
};

/// The addresses of interfaces that are up, IPv4 first.
std::vector<Interface> interfaces();
/// As in "lo (127.0.0.1), eth0 (10.0.0.1)".
std::string to_string(const std::vector<Interface>& list);

/// The numeric address for Gloo to listen on: that of the interface `chosen`, else of the one in
/// GLOO_SOCKET_IFNAME, else loopback if the whole job is on one host, else one that other hosts can
/// reach. A choice may list several, with commas, for the first that this host has.
std::string listening_address(const char* operation, bool is_one_host,
                              const std::string& chosen = {});

}  // namespace shardtensor::internal
