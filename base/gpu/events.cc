#include "shardtensor/base/gpu/events.h"

#include <chrono>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

namespace shardtensor::internal::cuda {
namespace {

using Clock = std::chrono::steady_clock;

constexpr std::chrono::milliseconds kSpin{5};
constexpr std::chrono::microseconds kNap{50};

class Sentinels {
 public:
  // The registry is never destroyed, since static objects may read tensors in their destructors.
  static Sentinels& all() {
    static Sentinels& sentinels = *new Sentinels;
    return sentinels;
  }

  void post(Device device, std::weak_ptr<const Sentinel> sentinel) {
    const std::lock_guard lock(mutex_);
    std::erase_if(posts_, [](const auto& post) { return post.second.expired(); });
    posts_.emplace_back(device, std::move(sentinel));
  }

  std::vector<std::shared_ptr<const Sentinel>> of(Device device) {
    const std::lock_guard lock(mutex_);
    std::vector<std::shared_ptr<const Sentinel>> found;
    for (const auto& [guarded, sentinel] : posts_) {
      if (auto held = sentinel.lock(); held && guarded == device) found.push_back(std::move(held));
    }
    return found;
  }

 private:
  std::mutex mutex_;
  std::vector<std::pair<Device, std::weak_ptr<const Sentinel>>> posts_;
};

}  // namespace

Event::Event(Stream stream)
    : device_(stream.device),
      handle_(driver().record(stream), [device = stream.device](CUevent_st* event) {
        attempt([&] { driver().destroy_event(event, device); });
      }) {}

void poll_until(absl::FunctionRef<bool()> is_done) {
  if (is_done()) return;
  const Clock::time_point began = Clock::now();
  do {
    Clock::now() - began < kSpin ? std::this_thread::yield() : std::this_thread::sleep_for(kNap);
  } while (!is_done());
}

void wait_for(const char* operation, Stream stream) {
  require_device(operation, stream.device);
  wait_for(operation, Event(stream));
}

void wait_for(const char* operation, const Event& end) {
  const auto sentinels = Sentinels::all().of(end.device());
  poll_until([&] {
    // The event is queried before the checks run, since aborting a communicator also makes it
    // happen.
    const bool is_done = end.has_happened();
    for (const auto& sentinel : sentinels) (*sentinel)(operation);
    return is_done;
  });
}

void post_sentinel(Device device, std::weak_ptr<const Sentinel> sentinel) {
  Sentinels::all().post(device, std::move(sentinel));
}

void attempt(absl::FunctionRef<void()> fn) noexcept {
  try {
    fn();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace shardtensor::internal::cuda
