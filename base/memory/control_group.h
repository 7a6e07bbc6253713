#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace shardtensor::internal {

/// This class reads a Linux control group of version 1 or 2. Reading its settings allocates
/// nothing.
class ControlGroup {
 public:
  /// Returns this process's group for `controller`, such as "memory" or "cpu", followed by the
  /// visible groups above it. `root` stands for "/", so that tests can supply their own /proc and
  /// /sys.
  static std::vector<ControlGroup> of_process(std::string_view controller,
                                              const std::string& root = "");

  /// Returns a number that is the same for all processes of this group, and differs between hosts.
  uint64_t id() const;

  /// Returns the CPU time that the group may use, in cores, if that is limited.
  std::optional<double> cpu_quota() const;
  /// Returns the bytes beyond which the group's processes are throttled, swapped out or killed, if
  /// there is such a limit.
  std::optional<int64_t> memory_limit() const;

  struct Room {
    /// The group can hold this many bytes, swap included, before a process is killed.
    int64_t total;
    /// This much of the total is unused, or holds caches that the kernel can drop.
    int64_t free;
  };
  /// Returns the group's room, or nothing if no use of memory gets its processes killed.
  std::optional<Room> memory_room() const;

 private:
  ControlGroup(std::string folder, bool is_v2) : folder_(std::move(folder)), is_v2_(is_v2) {}

  std::string folder_;
  bool is_v2_;
};

}  // namespace shardtensor::internal
