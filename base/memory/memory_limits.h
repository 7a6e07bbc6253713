#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "shardtensor/base/memory/control_group.h"

namespace shardtensor::internal {

inline constexpr int64_t kNoLimit = INT64_MAX;

// Under a limit on addresses, allocations fail.

/// Returns the most bytes that this process may map, under `ulimit -v`, `ulimit -d` and strict
/// overcommit accounting, or `kNoLimit`.
int64_t address_limit();
/// Returns whether the system would map `bytes` more at this moment.
bool can_map(int64_t bytes);
/// Returns the size of a new thread's stack.
int64_t thread_stack_bytes();
/// Lowers a count of threads until those beyond the first, at `bytes_each`, take at most a quarter
/// of the address limit. Ranks with equal limits get equal counts, and so equal rounding.
int threads_within_address_limit(int threads, int64_t bytes_each);

// Under a control group's limit, allocations succeed, and the process is killed when it uses them.

/// This class tracks the control groups that limit this process's memory, and how many processes
/// share each.
class MemoryGroups {
 public:
  /// `root` stands for "/", as in `ControlGroup::of_process`.
  explicit MemoryGroups(const std::string& root = "");

  /// Returns each group's `ControlGroup::id`, innermost first.
  std::vector<uint64_t> ids() const;
  /// Notes that group i holds at least `sharers[i]` processes that allocate as this one does.
  void set_sharers(std::span<const int> sharers);
  /// Returns this process's even share of the tightest limit, or `kNoLimit`.
  int64_t share_of_limit() const;

  /// Each member is the least value among the groups.
  struct Room {
    int64_t total = kNoLimit;
    int64_t free = kNoLimit;
    int64_t share_of_free = kNoLimit;
  };
  Room room() const;

 private:
  struct Limited {
    ControlGroup group;
    int sharers = 1;
  };

  std::vector<Limited> groups_;
};

}  // namespace shardtensor::internal
