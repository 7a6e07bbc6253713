#pragma once

#include <string>

#include "shardtensor/collectives/process_group.h"

namespace shardtensor::internal {

/// Returns how many cores this rank should use, which is at least 1. Ranks that may run on exactly
/// the same cores divide them evenly, and ranks in one control group divide its CPU quota; the
/// smaller share counts. Collective. `root` is as in `ControlGroup::of_process`.
int share_of_cores(ProcessGroup& world_group, const char* operation, const std::string& root = "");

/// Tells the memory pool how many of the job's processes are in each of its control groups.
/// Collective.
void share_memory_limits(ProcessGroup& world_group, const char* operation);

/// Returns a number for the host of each rank. Collective.
std::vector<int> hosts_of_ranks(ProcessGroup& world_group, const char* operation);

}  // namespace shardtensor::internal
