#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardtensor/base/util/thread_context.h"

namespace shardtensor::internal {

/// Holds what a `FusionReport` has seen.
struct FusionLog {
  /// Adds a line to this log and to those around it, and counts it in `count` unless that is null.
  void note(int64_t FusionLog::* count, const std::string& line) {
    for (FusionLog* log = this; log != nullptr; log = log->outer) {
      if (count != nullptr) ++(log->*count);
      if (log->lines.size() < kMostLines) {
        log->lines.push_back(line);
      } else {
        ++log->lines_left_out;
      }
    }
  }

  static constexpr size_t kMostLines = 1000;

  FusionLog* outer = nullptr;
  std::vector<std::string> lines = {};
  int64_t lines_left_out = 0;
  int64_t groups = 0;
  int64_t unfused = 0;
  int64_t rounds = 0;
  int64_t programs_built = 0;
};

}  // namespace shardtensor::internal
