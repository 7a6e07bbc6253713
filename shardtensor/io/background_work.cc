#include "shardtensor/io/background_work.h"

#include <algorithm>
#include <cstdio>
#include <cstdlib>
#include <mutex>

#include "shardtensor/base/util/affinity.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/io/errors.h"

namespace shardtensor::internal {
namespace {

struct WorkUnderWay {
  std::mutex mutex;
  std::vector<BackgroundWork*> list;
};

// The list is never destroyed, since a static object may need it at exit.
WorkUnderWay& work_under_way() {
  static auto& instance = *new WorkUnderWay;
  return instance;
}

}  // namespace

std::future<void> BackgroundWork::start(std::function<void()> write) {
  std::future<void> writing;
  start_unbound_threads([&] { writing = std::async(std::launch::async, std::move(write)); });
  // This handler is registered after the world's own, and so runs before MPI is finalised.
  [[maybe_unused]] static const int kRegistered = std::atexit(finish_all_at_exit);
  const std::lock_guard lock(work_under_way().mutex);
  work_under_way().list.push_back(this);
  return writing;
}

void BackgroundWork::mark_finished() {
  const std::lock_guard lock(work_under_way().mutex);
  std::erase(work_under_way().list, this);
}

BackgroundWork* BackgroundWork::find(absl::FunctionRef<bool(const BackgroundWork*)> matches) {
  const std::lock_guard lock(work_under_way().mutex);
  const auto found = std::ranges::find_if(work_under_way().list, matches);
  return found != work_under_way().list.end() ? *found : nullptr;
}

// Nothing can catch an error here, so it is printed, and the process fails.
void BackgroundWork::finish_all_at_exit() {
  const std::optional<Error> error = error_from([] {
    const auto is_own = [](const BackgroundWork* work) { return !work->is_inherited(); };
    while (BackgroundWork* work = find(is_own)) {
      if (work->thread_ != std::this_thread::get_id())
        fail_io("%s: the program exits while another thread's write is under way; wait for it",
                work->operation_);
      work->finish();
    }
  });
  if (!error) return;
  absl::FPrintF(stderr, "%s\n", error->what());
  std::fflush(nullptr);
  std::_Exit(EXIT_FAILURE);
}

}  // namespace shardtensor::internal
