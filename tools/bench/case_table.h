#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tools/bench/cases.h"

namespace shardtensor::tools {

inline constexpr int64_t kTargetSize = 4096;

struct Comparison {
  const char* ours;
  const char* baseline;
  // A target is the highest allowed ratio of our time to the baseline's, or the longest allowed
  // time in seconds.
  std::optional<double> ratio_target = {};
  std::optional<double> time_target = {};
  int target_ranks = 2;
};

struct Case {
  std::string name;
  std::function<Times(const BenchContext&)> measure;
  std::vector<Comparison> comparisons;
  // If this is true, the case's figures are bytes instead of seconds.
  bool is_memory = false;
};

/// Returns the standard cases. Their targets depend on whether the same-host path is in use.
std::vector<Case> all_cases(int64_t size, int ranks, bool is_within_host);

/// Returns the four redistributions at each power of two from 1 KiB to 16 times the bytes of a
/// matrix of side `size`.
std::vector<Case> sweep_cases(int64_t size, int ranks, bool is_within_host);

}  // namespace shardtensor::tools
