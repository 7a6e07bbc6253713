#include <exception>
#include <mutex>
#include <system_error>
#include <thread>
#include <vector>

#include "shardtensor/base/memory/memory_limits.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/collectives/transports/threads/thread_transport.h"
#include "shardtensor/collectives/world.h"
#include "shardtensor/collectives/world_state.h"

namespace shardtensor {

void run_ranks(int count, const std::function<void(World&)>& fn) {
  if (count < 1) internal::fail_argument("run_ranks: got %d ranks; ask for at least 1", count);
  std::vector<std::shared_ptr<internal::WorldState>> states;
  for (internal::Bootstrap& bootstrap : internal::make_thread_job(count)) {
    states.push_back(std::make_shared<internal::WorldState>(std::move(bootstrap)));
  }

  std::mutex mutex;
  std::exception_ptr earliest;
  const auto record = [&](const std::exception_ptr& error) {
    const std::lock_guard lock(mutex);
    if (!earliest) earliest = error;
  };
  const auto run_rank = [&](const std::shared_ptr<internal::WorldState>& state) {
    try {
      World world(state);
      fn(world);
    } catch (...) {
      record(std::current_exception());
    }
    // Closing makes the ranks that still wait for this one throw.
    state->close();
  };

  std::vector<std::thread> threads;
  threads.reserve(count);
  for (const auto& state : states) {
    try {
      threads.emplace_back(run_rank, state);
    } catch (const std::system_error& error) {
      record(std::make_exception_ptr(
          Error(internal::can_map(internal::thread_stack_bytes()) ? ErrorCode::kUnavailable
                                                                  : ErrorCode::kOutOfMemory,
                absl::StrFormat("run_ranks: cannot start %d threads (%s); use fewer ranks", count,
                                error.what()))));
      state->close();
    }
  }
  for (std::thread& thread : threads) thread.join();
  if (earliest) std::rethrow_exception(earliest);
}

}  // namespace shardtensor
