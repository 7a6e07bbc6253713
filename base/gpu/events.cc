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
constexpr std::chrono::microseconds kSleep{50};

class DeviceChecks {
 public:
  // The registry is never destroyed, since static objects may read tensors in their destructors.
  static DeviceChecks& all() {
    static DeviceChecks& checks = *new DeviceChecks;
    return checks;
  }

  void add(Device device, std::weak_ptr<const DeviceCheck> check) {
    const std::lock_guard lock(mutex_);
    std::erase_if(checks_, [](const auto& entry) { return entry.second.expired(); });
    checks_.emplace_back(device, std::move(check));
  }

  std::vector<std::shared_ptr<const DeviceCheck>> of(Device device) {
    const std::lock_guard lock(mutex_);
    std::vector<std::shared_ptr<const DeviceCheck>> found;
    for (const auto& [guarded, check] : checks_) {
      if (auto held = check.lock(); held && guarded == device) found.push_back(std::move(held));
    }
    return found;
  }

 private:
  std::mutex mutex_;
  std::vector<std::pair<Device, std::weak_ptr<const DeviceCheck>>> checks_;
};

}  // namespace

Event::Event(Stream stream)
    : device_(stream.device),
      handle_(driver().record(stream), [device = stream.device](CUevent_st* event) {
        ignore_errors([&] { driver().destroy_event(event, device); });
      }) {}

void poll_until(absl::FunctionRef<bool()> is_done) {
  if (is_done()) return;
  const Clock::time_point began = Clock::now();
  do {
    Clock::now() - began < kSpin ? std::this_thread::yield() : std::this_thread::sleep_for(kSleep);
  } while (!is_done());
}

void wait_for(const char* operation, Stream stream) {
  require_device(operation, stream.device);
  wait_for(operation, Event(stream));
}

void wait_for(const char* operation, const Event& end) {
  const auto checks = DeviceChecks::all().of(end.device());
  poll_until([&] {
    // The event is queried before the checks run, since aborting a communicator also makes it
    // happen.
    const bool is_done = end.has_happened();
    for (const auto& check : checks) (*check)(operation, is_done);
    return is_done;
  });
}

void register_device_check(Device device, std::weak_ptr<const DeviceCheck> check) {
  DeviceChecks::all().add(device, std::move(check));
}

void ignore_errors(absl::FunctionRef<void()> fn) noexcept {
  try {
    fn();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

}  // namespace shardtensor::internal::cuda
