#include "shardtensor/collectives/cores.h"

#include <sched.h>

#include <algorithm>

#include "shardtensor/base/hash.h"
#include "shardtensor/collectives/host.h"
#include "shardtensor/collectives/metadata.h"

namespace shardtensor::internal {

int share_of_cores(ProcessGroup& everyone, const char* operation) {
  const cpu_set_t allowed = allowed_cores();
  const uint64_t own =
      Hash().add_all(host_name()).add_all(std::as_bytes(std::span(&allowed, 1))).value();
  const auto sharers = std::ranges::count(gather_values(everyone, operation, own), own);
  return std::max(CPU_COUNT(&allowed) / static_cast<int>(sharers), 1);
}

}  // namespace shardtensor::internal
