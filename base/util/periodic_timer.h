#pragma once

#include <chrono>
#include <condition_variable>
#include <functional>
#include <mutex>
#include <thread>
#include <utility>

namespace shardtensor::internal {

/// A timer calls a function at intervals, on a thread of its own, until the timer is destroyed.
class PeriodicTimer {
 public:
  PeriodicTimer(std::chrono::milliseconds interval, std::function<void()> on_tick)
      : thread_([this, interval, tick = std::move(on_tick)] {
          std::unique_lock lock(mutex_);
          while (!stopped_.wait_for(lock, interval, [this] { return is_stopped_; })) tick();
        }) {}

  PeriodicTimer(const PeriodicTimer&) = delete;
  PeriodicTimer& operator=(const PeriodicTimer&) = delete;

  ~PeriodicTimer() {
    {
      const std::lock_guard lock(mutex_);
      is_stopped_ = true;
    }
    stopped_.notify_one();
    thread_.join();
  }

 private:
  std::mutex mutex_;
  std::condition_variable stopped_;
  bool is_stopped_ = false;
  std::thread thread_;
};

}  // namespace shardtensor::internal
