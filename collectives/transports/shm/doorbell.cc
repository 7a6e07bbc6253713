#include "shardtensor/collectives/transports/shm/doorbell.h"

#include <linux/futex.h>
#include <sched.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <chrono>

namespace shardtensor::internal {
namespace {

using std::chrono::microseconds;
using std::chrono::nanoseconds;

// This many spins take about 10 us. They are skipped if the peer is likely to need this very core.
constexpr int kSpinsBeforeYield = 500;
// A wait yields for this long before it sleeps. Waking a core takes some 50 us, which is little
// beside a longer wait.
constexpr microseconds kYielding{1000};
constexpr microseconds kShortSleep{100};

void relax() {
#ifdef __x86_64__
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  // Most cores ignore `yield`, whereas this takes about as long as x86's pause.
  asm volatile("isb");
#endif
}

}  // namespace

bool Doorbell::wait(absl::FunctionRef<bool()> is_ready, Transport& transport,
                    bool is_oversubscribed) {
  for (int spin = 0; spin < kSpinsBeforeYield && !is_oversubscribed; ++spin) {
    if (is_ready()) return true;
    relax();
  }
  const auto began = std::chrono::steady_clock::now();
  const auto waited = [&] { return std::chrono::steady_clock::now() - began; };
  while (waited() < kYielding) {
    if (is_ready()) return true;
    transport.progress();
    sched_yield();
  }
  // `ring` has no fence, which saves one in every message, so it may miss an owner that is just
  // falling asleep. The first sleep after being awake is therefore short.
  while (!is_ready() && waited() < Transport::kTick) {
    const bool was_awake = is_asleep_.exchange(1) == 0;
    const bool is_short = transport.progress() || was_awake;
    const nanoseconds duration =
        is_short ? kShortSleep : std::max<nanoseconds>(Transport::kTick - waited(), {});
    const timespec limit = {0, duration.count()};
    if (!is_ready()) syscall(SYS_futex, &is_asleep_, FUTEX_WAIT, 1, &limit);
  }
  is_asleep_.store(0, std::memory_order_relaxed);
  return is_ready();
}

void Doorbell::wake() {
  if (is_asleep_.exchange(0) != 0) syscall(SYS_futex, &is_asleep_, FUTEX_WAKE, 1);
}

}  // namespace shardtensor::internal
