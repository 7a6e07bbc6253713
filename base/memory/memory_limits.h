#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "shardtensor/base/memory/control_group.h"

namespace shardtensor::internal {

inline constexpr int64_t kNoLimit = INT64_MAX;

// Limits on addresses make allocations fail.

/// The most bytes that this process may map, by `ulimit -v`, `ulimit -d` or strict overcommit
/// accounting, or `kNoLimit`.
int64_t address_limit();
/// Whether the system would map `bytes` more just now.
bool can_map(int64_t bytes);
/// The size of a new thread's stack.
int64_t thread_stack_bytes();
/// Lowers a count of threads until those beyond the first, at `bytes_each`, take at most a quarter
/// of the address limit. Ranks with equal limits get equal counts, and so equal rounding.
int threads_within_address_limit(int threads, int64_t bytes_each);

// Limits of control groups let allocations succeed, and kill the process that uses them.

/// The control groups that limit this process's memory, and how many processes share each.
class MemoryGroups {
 public:
  /// `root` is as in `ControlGroup::of_process`.
  explicit MemoryGroups(const std::string& root = "");

  /// The groups' `ControlGroup::id`s, innermost first.
  std::vector<uint64_t> ids() const;
  /// Notes that each of the first groups holds at least so many processes that allocate like this.
  void set_sharers(std::span<const int> sharers);
  /// This process's even share of the tightest limit, or `kNoLimit`.
  int64_t share_of_limit() const;

  /// Each member is the least among the groups.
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
