#pragma once

#include <unistd.h>

#include <chrono>
#include <cstdint>
#include <memory>
#include <mutex>
#include <string>
#include <utility>
#include <variant>
#include <vector>

#include "shardtensor/collectives/traffic.h"

namespace shardtensor::internal {

/// One rank's file in Chrome's trace format. The file is valid JSON after every event, so a job
/// that hangs or is killed leaves a usable one. If the disk fills up, later events are dropped.
/// Thread-safe.
class Trace {
 public:
  using Clock = std::chrono::system_clock;  // The wall clock makes the ranks' files line up.
  using Arguments = std::vector<std::pair<const char*, std::variant<int64_t, std::string>>>;

  /// Starts a new file in the folder that SHARDTENSOR_TRACE names. Returns null if the variable is
  /// not set.
  static std::unique_ptr<Trace> from_environment(int rank);

  Trace(const std::string& folder, int rank);
  Trace(const Trace&) = delete;
  Trace& operator=(const Trace&) = delete;
  ~Trace();

  /// Records an event that began at `began` and ends now.
  void span(const char* category, const char* name, Clock::time_point began,
            const Arguments& arguments);
  /// Records an instantaneous event.
  void mark(const char* category, const char* name, const Arguments& arguments);
  void count(const Traffic& total);

 private:
  void write(const char* phase, const char* category, const char* name, Clock::time_point began,
             const Arguments& arguments);

  int rank_;
  pid_t process_ = getpid();
  int descriptor_ = -1;
  std::mutex mutex_;
  int64_t end_of_events_ = 0;
};

}  // namespace shardtensor::internal
