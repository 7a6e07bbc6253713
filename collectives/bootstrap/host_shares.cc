#include "shardtensor/collectives/bootstrap/host_shares.h"

#include <sched.h>
#include <sys/stat.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <map>
#include <set>

#include "shardtensor/base/memory/control_group.h"
#include "shardtensor/base/memory/pool.h"
#include "shardtensor/base/util/affinity.h"
#include "shardtensor/base/util/hash.h"
#include "shardtensor/collectives/bootstrap/host.h"
#include "shardtensor/collectives/metadata.h"

namespace shardtensor::internal {
namespace {

// For each of this rank's `resources`, counts the distinct values of `user` among the ranks that
// have that resource.
std::vector<int> count_sharers(ProcessGroup& world_group, const char* operation, uint64_t user,
                               const std::vector<uint64_t>& resources) {
  struct Record {
    uint64_t user;
    std::array<uint64_t, 7> resources;
  };
  Record own = {user, {}};
  std::copy_n(resources.begin(), std::min(resources.size(), own.resources.size()),
              own.resources.begin());
  const std::vector<Record> records = gather_values(world_group, operation, own);
  std::vector<int> counts;
  for (const uint64_t resource : resources) {
    std::set<uint64_t> users = {user};
    for (const Record& record : records) {
      if (std::ranges::count(record.resources, resource) != 0) users.insert(record.user);
    }
    counts.push_back(static_cast<int>(users.size()));
  }
  return counts;
}

}  // namespace

int share_of_cores(ProcessGroup& world_group, const char* operation, const std::string& root) {
  const cpu_set_t allowed = cores_of_rank();
  std::vector<uint64_t> resources = {
      Hash().add_all(host_name()).add_all(std::as_bytes(std::span(&allowed, 1))).value()};
  std::vector<double> cores = {static_cast<double>(CPU_COUNT(&allowed))};
  for (const ControlGroup& group : ControlGroup::of_process("cpu", root)) {
    if (const std::optional<double> quota = group.cpu_quota()) {
      resources.push_back(group.id());
      cores.push_back(*quota);
    }
  }
  const std::vector<int> sharers =
      count_sharers(world_group, operation, world_group.rank(), resources);
  for (size_t at = 0; at < cores.size(); ++at) cores[at] /= sharers[at];
  // This rounds down, since one throttled thread holds up all the others.
  return std::max(static_cast<int>(std::ranges::min(cores)), 1);
}

std::vector<int> hosts_of_ranks(ProcessGroup& world_group, const char* operation) {
  std::map<uint64_t, int> numbers;
  std::vector<int> hosts;
  for (const uint64_t identity :
       gather_values(world_group, operation, Hash().add_all(host_identity()).value()))
    hosts.push_back(numbers.try_emplace(identity, numbers.size()).first->second);
  return hosts;
}

void share_memory_limits(ProcessGroup& world_group, const char* operation) {
  // Ranks that are threads of one process share a pool, so this counts processes. Processes in
  // different containers may have the same id, so the PID namespace is part of the key.
  struct stat numbering = {};
  stat("/proc/self/ns/pid", &numbering);
  const uint64_t process = Hash().add(getpid()).add(numbering.st_ino).value();
  Pool::global().set_sharers(
      count_sharers(world_group, operation, process, Pool::global().group_ids()));
}

}  // namespace shardtensor::internal
