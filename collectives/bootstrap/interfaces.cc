#include "shardtensor/collectives/bootstrap/interfaces.h"

#include <absl/strings/str_cat.h>
#include <absl/strings/str_join.h>
#include <absl/strings/str_split.h>
#include <ifaddrs.h>
#include <net/if.h>
#include <netdb.h>
#include <netinet/in.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <functional>
#include <vector>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/collectives/bootstrap/host.h"

namespace shardtensor::internal {
namespace {

std::string numeric(const sockaddr* address) {
  std::array<char, NI_MAXHOST> text = {};
  const socklen_t length =
      address->sa_family == AF_INET ? sizeof(sockaddr_in) : sizeof(sockaddr_in6);
  getnameinfo(address, length, text.data(), text.size(), nullptr, 0, NI_NUMERICHOST);
  return text.data();
}

std::vector<std::string> addresses_of_host_name() {
  std::vector<std::string> addresses;
  addrinfo* list = nullptr;
  if (getaddrinfo(host_name().c_str(), nullptr, nullptr, &list) != 0) return addresses;
  for (const addrinfo* entry = list; entry != nullptr; entry = entry->ai_next) {
    addresses.push_back(numeric(entry->ai_addr));
  }
  freeaddrinfo(list);
  return addresses;
}

}  // namespace

std::vector<Interface> interfaces() {
  std::vector<Interface> found;
  ifaddrs* list = nullptr;
  if (getifaddrs(&list) != 0) return found;
  for (const int family : {AF_INET, AF_INET6}) {
    for (const ifaddrs* entry = list; entry != nullptr; entry = entry->ifa_next) {
      if (entry->ifa_addr == nullptr || entry->ifa_addr->sa_family != family ||
          (entry->ifa_flags & IFF_UP) == 0) {
        continue;
      }
      const std::string address = numeric(entry->ifa_addr);
      if (address.find('%') != std::string::npos) continue;  // The address is link-local.
      found.push_back({entry->ifa_name, address, (entry->ifa_flags & IFF_LOOPBACK) != 0});
    }
  }
  freeifaddrs(list);
  return found;
}

std::string to_string(const std::vector<Interface>& list) {
  return absl::StrJoin(list, ", ", [](std::string* out, const Interface& interface) {
    absl::StrAppend(out, interface.name, " (", interface.address, ")");
  });
}

std::string listening_address(const char* operation, bool is_one_host, const std::string& chosen) {
  const char* setting = chosen.empty() ? "GLOO_SOCKET_IFNAME" : "the option network_interface";
  const char* names = chosen.empty() ? std::getenv(setting) : chosen.c_str();
  const bool is_chosen = names != nullptr && *names != '\0';
  if (is_one_host && !is_chosen) return "127.0.0.1";

  const std::vector<Interface> all = interfaces();
  if (is_chosen) {
    for (const auto name : absl::StrSplit(names, ',')) {
      const auto found = std::ranges::find(all, std::string(name), &Interface::name);
      if (found != all.end()) return found->address;
    }
  } else {
    std::vector<Interface> external = all;
    std::erase_if(external, std::mem_fn(&Interface::is_loopback));
    const std::vector<std::string> preferred = addresses_of_host_name();
    const auto named = std::ranges::find_first_of(external, preferred, {}, &Interface::address);
    if (!external.empty()) return (named != external.end() ? *named : external.front()).address;
  }
  fail(ErrorCode::kUnavailable, "%s: host %s has no network interface %s; set %s to one of: %s",
       operation, host_name(),
       is_chosen ? absl::StrCat("named \"", names, "\"") : "that other hosts can reach", setting,
       to_string(all));
}

}  // namespace shardtensor::internal
