#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace shardtensor::internal {

/// A Linux control group, of version 1 or 2. Reading its settings allocates nothing.
class ControlGroup {
 public:
  /// This process's group for `controller`, such as "memory" or "cpu", and then the visible groups
  /// above it. `root` stands for "/", so that tests can supply /proc and /sys.
  static std::vector<ControlGroup> of_process(std::string_view controller,
                                              const std::string& root = "");

  /// A number that is the same for all processes of this group, and differs between hosts.
  uint64_t id() const;

  /// The CPU time that the group may use, in cores, if that is limited.
  std::optional<double> cpu_quota() const;
  /// The bytes beyond which the group's processes are throttled, swapped out or killed, if any.
  std::optional<int64_t> memory_limit() const;

  struct Room {
    int64_t total;  ///< What the group can hold before a process is killed, with swap.
    int64_t free;   ///< How much of that is unused, or holds caches that the kernel can drop.
  };
  /// Empty if no use of memory gets the group's processes killed.
  std::optional<Room> memory_room() const;

 private:
  ControlGroup(std::string folder, bool is_v2) : folder_(std::move(folder)), is_v2_(is_v2) {}

  std::string folder_;
  bool is_v2_;
};

}  // namespace shardtensor::internal
