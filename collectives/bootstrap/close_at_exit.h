#pragma once

#include <unistd.h>

#include <cstdlib>
#include <memory>
#include <mutex>
#include <thread>
#include <vector>

namespace shardtensor::internal {

/// Arranges for `object->close()` to run if this thread calls `exit` while the object lives, since
/// `exit` skips the destructors of locals. The call comes before the clean-up of any library that
/// was started before the first object of this type was registered.
template <typename T>
void close_at_exit(const std::shared_ptr<T>& object) {
  struct Entry {
    std::weak_ptr<T> object;
    pid_t process = getpid();
    std::thread::id thread = std::this_thread::get_id();
  };
  static std::mutex mutex;
  static std::vector<Entry> entries;
  [[maybe_unused]] static const int registered = std::atexit([] {
    const std::lock_guard lock(mutex);
    for (const Entry& entry : entries) {
      if (entry.process != getpid() || entry.thread != std::this_thread::get_id()) continue;
      if (const auto held = entry.object.lock()) held->close();
    }
  });
  const std::lock_guard lock(mutex);
  std::erase_if(entries, [](const Entry& entry) { return entry.object.expired(); });
  entries.push_back({object});
}

}  // namespace shardtensor::internal
