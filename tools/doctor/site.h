#pragma once

#include <string>
#include <vector>

#include "shardtensor/collectives/world.h"

namespace shardtensor::tools {

/// Describes the machines that a job runs on.
struct Site {
  /// This lists the ranks of each host. Rank 0's host comes first.
  std::vector<std::vector<int>> hosts;
  /// This text gives versions, hosts, interfaces and devices, for people to read.
  std::string description;
  bool has_a_gpu_per_rank = true;
};

/// Gathers the description from all ranks. It is collective, and makes no CUDA call unless
/// `looks_for_gpus` is true.
Site describe_site(const World& world, bool looks_for_gpus);

}  // namespace shardtensor::tools
