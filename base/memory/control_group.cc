#include "shardtensor/base/memory/control_group.h"

#include <absl/strings/str_replace.h>
#include <absl/strings/str_split.h>
#include <fcntl.h>
#include <sys/stat.h>
#include <sys/sysinfo.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <climits>
#include <cstdio>
#include <fstream>

#include "shardtensor/base/util/hash.h"

namespace shardtensor::internal {
namespace {

// Version 1 writes a number near 2^63 for "no limit".
constexpr int64_t kLargestLimit = int64_t{1} << 60;

// This class reads one of a group's files. A missing file reads as empty.
class GroupFile {
 public:
  GroupFile(const std::string& folder, const char* name) {
    std::array<char, PATH_MAX> path;
    std::snprintf(path.data(), path.size(), "%s/%s", folder.c_str(), name);
    const int descriptor = open(path.data(), O_RDONLY | O_CLOEXEC);
    if (descriptor < 0) return;
    size_ = std::max<ssize_t>(read(descriptor, text_.data(), text_.size()), 0);
    close(descriptor);
  }

  // Returns the number that starts the file, or nothing for "max" and -1, which mean no limit.
  std::optional<int64_t> number() const { return number_at(0); }
  std::optional<int64_t> second_number() const { return number_at(text().find(' ') + 1); }

  // Returns the number on the line that starts with `key`, or 0 if there is no such line.
  int64_t field(std::string_view key) const {
    for (size_t at = text().find(key); at != std::string_view::npos;
         at = text().find(key, at + 1)) {
      if ((at == 0 || text_[at - 1] == '\n') && text().substr(at + key.size()).starts_with(' '))
        return number_at(at + key.size() + 1).value_or(0);
    }
    return 0;
  }

 private:
  std::string_view text() const { return {text_.data(), size_}; }

  std::optional<int64_t> number_at(size_t offset) const {
    int64_t value = -1;
    std::from_chars(text_.data() + offset, text_.data() + size_, value);
    return value >= 0 && value < kLargestLimit ? std::optional(value) : std::nullopt;
  }

  std::array<char, 8192> text_;
  size_t size_ = 0;
};

bool lists(const std::string& words, std::string_view word) {
  return ("," + words + ",").find("," + std::string(word) + ",") != std::string::npos;
}

struct Membership {
  std::string path;
  bool is_v2 = false;
};

// A controller that has a hierarchy of version 1 is not in that of version 2.
std::optional<Membership> membership(std::string_view controller, const std::string& root) {
  std::optional<Membership> unified;
  std::ifstream file(root + "/proc/self/cgroup");
  for (std::string line; std::getline(file, line);) {
    const std::vector<std::string> fields = absl::StrSplit(line, absl::MaxSplits(':', 2));
    if (fields.size() != 3) continue;
    if (lists(fields[1], controller)) return Membership{fields[2], false};
    if (fields[1].empty()) unified = {fields[2], true};
  }
  return unified;
}

std::string unescaped(const std::string& path) {
  return absl::StrReplaceAll(path, {{"\\040", " "}, {"\\011", "\t"}, {"\\134", "\\"}});
}

int64_t free_swap() {
  struct sysinfo system = {};
  sysinfo(&system);
  return static_cast<int64_t>(system.freeswap * system.mem_unit);
}

}  // namespace

std::vector<ControlGroup> ControlGroup::of_process(std::string_view controller,
                                                   const std::string& root) {
  const std::optional<Membership> own = membership(controller, root);
  std::vector<ControlGroup> groups;
  if (!own || own->path.starts_with("/..")) return groups;
  std::ifstream mounts(root + "/proc/self/mountinfo");
  for (std::string line; std::getline(mounts, line);) {
    // The fourth and fifth fields are the group that is mounted and its folder. The last three are
    // the file system, its source and its options.
    const std::vector<std::string> fields = absl::StrSplit(line, ' ');
    if (fields.size() < 10 || fields[fields.size() - 3] != (own->is_v2 ? "cgroup2" : "cgroup") ||
        (!own->is_v2 && !lists(fields.back(), controller)))
      continue;
    const std::string top = fields[3] == "/" ? "" : unescaped(fields[3]);
    if (!(own->path + "/").starts_with(top + "/")) continue;
    // A later mount covers an earlier one.
    groups.clear();
    std::string below = own->path == "/" ? "" : own->path.substr(top.size());
    for (;; below.resize(below.rfind('/'))) {
      std::string folder = root + unescaped(fields[4]);
      groups.push_back({std::move(folder.append(below)), own->is_v2});
      if (below.empty()) break;
    }
  }
  return groups;
}

uint64_t ControlGroup::id() const {
  std::string boot;
  std::ifstream("/proc/sys/kernel/random/boot_id") >> boot;
  struct stat status = {};
  stat(folder_.c_str(), &status);
  return Hash().add_all(boot).add(status.st_dev).add(status.st_ino).value();
}

std::optional<double> ControlGroup::cpu_quota() const {
  const GroupFile file(folder_, is_v2_ ? "cpu.max" : "cpu.cfs_quota_us");
  const std::optional<int64_t> quota = file.number();
  if (!quota) return {};
  const std::optional<int64_t> period =
      is_v2_ ? file.second_number() : GroupFile(folder_, "cpu.cfs_period_us").number();
  if (period.value_or(0) == 0) return {};
  return static_cast<double>(*quota) / static_cast<double>(*period);
}

std::optional<int64_t> ControlGroup::memory_limit() const {
  if (!is_v2_) return GroupFile(folder_, "memory.limit_in_bytes").number();
  const std::optional<int64_t> high = GroupFile(folder_, "memory.high").number();
  const std::optional<int64_t> max = GroupFile(folder_, "memory.max").number();
  return high && max ? std::min(high, max) : std::max(high, max);
}

std::optional<ControlGroup::Room> ControlGroup::memory_room() const {
  const auto number = [&](const char* name) { return GroupFile(folder_, name).number(); };
  const std::optional<int64_t> limit = number(is_v2_ ? "memory.max" : "memory.limit_in_bytes");
  if (!limit) return {};
  const int64_t used = number(is_v2_ ? "memory.current" : "memory.usage_in_bytes").value_or(0);
  const GroupFile statistics(folder_, "memory.stat");
  // Version 1 does not say how much of the kernel's own memory is cache. It is better to count all
  // of it as cache than to refuse a tensor that would fit.
  const int64_t droppable =
      is_v2_ ? statistics.field("active_file") + statistics.field("inactive_file") +
                   statistics.field("slab_reclaimable")
             : statistics.field("total_active_file") + statistics.field("total_inactive_file") +
                   number("memory.kmem.usage_in_bytes").value_or(0);

  int64_t swap = free_swap();
  const int64_t swapped =
      is_v2_ ? number("memory.swap.current").value_or(0) : statistics.field("total_swap");
  // Version 1 limits the sum of memory and swap.
  if (const auto most = number(is_v2_ ? "memory.swap.max" : "memory.memsw.limit_in_bytes"))
    swap = std::clamp<int64_t>(*most - (is_v2_ ? 0 : *limit) - swapped, 0, swap);
  return Room{.total = *limit + swapped + swap, .free = *limit - used + droppable + swap};
}

}  // namespace shardtensor::internal
