// These tests fake control groups of both versions, with folders that stand for /proc and /sys.

#include "shardtensor/base/memory/control_group.h"

#include <filesystem>

#include "shardtensor/base/memory/pool.h"
#include "shardtensor/base/util/affinity.h"
#include "shardtensor/collectives/bootstrap/host_shares.h"
#include "shardtensor/collectives/world_state.h"
#include "tests/support/ranks.h"
#include "tests/support/scratch.h"

namespace shardtensor::test {
namespace {

using internal::ControlGroup;
using internal::MemoryGroups;
using internal::Pool;

constexpr int64_t mib(int64_t count) { return count << 20; }

// The process is in the group /job/task, and no group has a limit yet.
class FakeGroups {
 public:
  explicit FakeGroups(bool is_v2) : is_v2_(is_v2) {
    files_.put("proc/self/cgroup", is_v2 ? "0::/job/task\n"
                                         : "5:cpuset:/other\n4:memory:/job/task\n"
                                           "3:cpu,cpuacct:/job/task\n0::/other\n");
    files_.put("proc/self/mountinfo",
               "20 1 8:1 / / rw shared:1 - ext4 /dev/sda1 rw\n"
               "30 20 0:30 / /groups/cpuset rw - cgroup cgroup rw,cpuset\n"
               "31 20 0:31 / /groups/cpu rw shared:7 - cgroup cgroup rw,cpu,cpuacct\n"
               "32 20 0:32 / /groups/memory rw - cgroup cgroup rw,memory\n"
               "33 20 0:33 / /groups/all\\040in\\040one rw - cgroup2 cgroup2 rw\n");
    for (const char* group : {"job", "job/task"}) {
      put("memory", group, is_v2 ? "memory.max" : "memory.limit_in_bytes",
          is_v2 ? "max" : "9223372036854771712");
      put("cpu", group, is_v2 ? "cpu.max" : "cpu.cfs_quota_us", is_v2 ? "max 100000" : "-1");
    }
  }

  std::string root() const { return files_ / "."; }
  const Scratch& files() const { return files_; }

  // Limits a group's memory, and forbids it to swap.
  void set_memory(const char* group, int64_t limit, int64_t used, int64_t file_cache = 0) const {
    const std::string half = std::to_string(file_cache / 2);
    put("memory", group, is_v2_ ? "memory.max" : "memory.limit_in_bytes", std::to_string(limit));
    put("memory", group, is_v2_ ? "memory.swap.max" : "memory.memsw.limit_in_bytes",
        std::to_string(is_v2_ ? 0 : limit));
    put("memory", group, is_v2_ ? "memory.current" : "memory.usage_in_bytes", std::to_string(used));
    put("memory", group, "memory.stat",
        is_v2_ ? "anon 7\ninactive_file " + half + "\nactive_file " + half
               : "active_file 7\ntotal_inactive_file " + half + "\ntotal_active_file " + half);
  }

  void set_quota(const char* group, int percent) const {
    const std::string quota = std::to_string(percent * 500);
    put("cpu", group, is_v2_ ? "cpu.max" : "cpu.cfs_quota_us", is_v2_ ? quota + " 50000" : quota);
    put("cpu", group, "cpu.cfs_period_us", "50000");
  }

  void put(const char* controller, const char* group, const char* name,
           const std::string& text) const {
    files_.put(
        std::filesystem::path("groups") / (is_v2_ ? "all in one" : controller) / group / name,
        text + "\n");
  }

 private:
  bool is_v2_;
  Scratch files_{World::alone()};
};

TEST_CASE("the tightest of nested control groups counts, and file caches count as free") {
  for (const bool is_v2 : {false, true}) {
    const FakeGroups groups(is_v2);
    CHECK(MemoryGroups(groups.root()).share_of_limit() == internal::kNoLimit);
    CHECK(MemoryGroups(groups.root()).room().free == internal::kNoLimit);

    groups.set_memory("job", mib(1000), mib(950), mib(50));
    groups.set_memory("job/task", mib(400), mib(100));
    MemoryGroups memory(groups.root());
    CHECK(memory.share_of_limit() == mib(400));
    CHECK(memory.room().total == mib(400));
    CHECK(memory.room().free == mib(100));
    memory.set_sharers(std::array{1, 4});
    CHECK(memory.share_of_limit() == mib(250));
    CHECK(memory.room().share_of_free == mib(25));
  }
}

TEST_CASE("a container that mounts only its own control group finds its limit") {
  const FakeGroups groups(/*is_v2=*/false);
  groups.files().put("proc/self/mountinfo",
                     "31 20 0:32 /jo /groups/other rw - cgroup cgroup rw,memory\n"
                     "32 20 0:32 /job/task /groups/memory rw - cgroup cgroup rw,memory\n");
  groups.set_memory(".", mib(64), 0);
  CHECK(ControlGroup::of_process("memory", groups.root()).size() == 1);
  CHECK(MemoryGroups(groups.root()).share_of_limit() == mib(64));
  CHECK(ControlGroup::of_process("cpu", groups.root()).empty());
  CHECK(ControlGroup::of_process("memory", groups.root() + "/absent").empty());
}

TEST_CASE("a limit that only throttles bounds the cache and refuses nothing") {
  const FakeGroups groups(/*is_v2=*/true);
  groups.put("memory", "job", "memory.high", std::to_string(mib(16)));
  CHECK(MemoryGroups(groups.root()).share_of_limit() == mib(16));
  CHECK(MemoryGroups(groups.root()).room().free == internal::kNoLimit);
}

TEST_CASE("the caches of a control group's processes together hold an eighth of its limit") {
  const FakeGroups groups(/*is_v2=*/true);
  groups.set_memory("job", mib(256), 0);
  Pool pool{MemoryGroups(groups.root())};
  const auto cached_after_freeing = [&](int count) {
    std::vector<std::byte*> blocks(count);
    for (std::byte*& block : blocks) block = pool.allocate(mib(1));
    for (std::byte* block : blocks) pool.release(block);
    return pool.stats().bytes_cached;
  };
  CHECK(cached_after_freeing(50) == mib(32));
  pool.set_sharers(std::array{4});
  CHECK(cached_after_freeing(50) == mib(8));
  pool.set_limit(mib(40));
  CHECK(cached_after_freeing(50) == mib(40));
}

TEST_CASE("a steady step asks the system for nothing under a control group's limit") {
  const FakeGroups groups(/*is_v2=*/true);
  groups.set_memory("job", mib(256), 0);
  Pool pool{MemoryGroups(groups.root())};
  for (int step = 0; step < 3; ++step) {
    const std::array blocks = {pool.allocate(mib(64)), pool.allocate(mib(64))};
    for (std::byte* block : blocks) pool.release(block);
  }
  CHECK(pool.stats().system_allocations == 2);
}

TEST_CASE("the pool gives up its cache when a control group fills, and then refuses") {
  for (const bool is_v2 : {false, true}) {
    const FakeGroups groups(is_v2);
    groups.set_memory("job", mib(256), 0);
    Pool pool{MemoryGroups(groups.root())};
    pool.release(pool.allocate(mib(3)));
    CHECK(pool.stats().bytes_cached == mib(3));
    groups.set_memory("job", mib(256), mib(240));
    CHECK(pool.allocate(mib(20)) == nullptr);
    CHECK(pool.stats().bytes_cached == 0);

    groups.set_memory("job", mib(256), mib(240), mib(200));
    std::byte* unwritten = pool.allocate(mib(150));
    REQUIRE(unwritten != nullptr);
    CHECK(pool.allocate(mib(150)) == nullptr);
    pool.release(unwritten);
  }
}

TEST_CASE("ranks divide the CPU quotas of the control groups that they share") {
  const cpu_set_t allowed = internal::cores_of_rank();
  const int cores = CPU_COUNT(&allowed);
  for (const bool is_v2 : {false, true}) {
    const FakeGroups groups(is_v2);
    const auto expect_share = [&](int ranks, int expected) {
      on_ranks({ranks}, [&](World& world) {
        EXPECT_EQ(internal::share_of_cores(world.state().control(), "test", groups.root()),
                  std::max(std::min(expected, cores / ranks), 1));
      });
    };
    expect_share(1, cores);
    groups.set_quota("job/task", 450);
    CHECK(ControlGroup::of_process("cpu", groups.root())[0].cpu_quota() == 4.5);
    expect_share(1, 4);
    expect_share(2, 2);
    groups.set_quota("job", 150);
    expect_share(1, 1);
    groups.set_quota("job", 20);
    expect_share(1, 1);
  }
}

}  // namespace
}  // namespace shardtensor::test
