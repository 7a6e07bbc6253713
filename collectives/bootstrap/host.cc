#include "shardtensor/collectives/bootstrap/host.h"

#include <absl/strings/str_cat.h>
#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <fstream>

namespace shardtensor::internal {

std::string host_name() {
  std::array<char, 256> name = {};
  gethostname(name.data(), name.size() - 1);
  return name.data();
}

std::string host_identity() {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat network_namespace = {};
  stat("/proc/self/ns/net", &network_namespace);
  return absl::StrCat(host_name(), " ", boot, " ", network_namespace.st_ino);
}

}  // namespace shardtensor::internal
