#pragma once

#include <string>

#include "shardtensor/collectives/process_group.h"

namespace shardtensor::internal {

/// This rank's share of the cores that it may run on, among the ranks that may run on just the same
/// ones, or of a control group's CPU quota if that is less. At least 1. Collective. `root` is as in
/// `ControlGroup::of_process`.
int share_of_cores(ProcessGroup& world_group, const char* operation, const std::string& root = "");

/// Tells the memory pool how many of the job's processes are in each of its control groups.
/// Collective.
void share_memory_limits(ProcessGroup& world_group, const char* operation);

}  // namespace shardtensor::internal
