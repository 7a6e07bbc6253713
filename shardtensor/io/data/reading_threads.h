#pragma once

#include <condition_variable>
#include <deque>
#include <future>
#include <mutex>
#include <thread>

#include "shardtensor/base/util/affinity.h"
#include "shardtensor/io/data/reader_state.h"

namespace shardtensor::internal {

/// A pool of threads that start reads in the order of their submission. Reads that have not begun
/// when the pool is destroyed never run.
class ReadingThreads {
 public:
  explicit ReadingThreads(int count) {
    start_unbound_threads([&] {
      while (std::ssize(threads_) < count)
        threads_.emplace_back([this](const std::stop_token& stop) { work(stop); });
    });
  }

  std::future<HostSample> submit(std::function<HostSample()> read) {
    const std::lock_guard lock(mutex_);
    has_work_.notify_one();
    return reads_.emplace_back(std::move(read)).get_future();
  }

 private:
  void work(const std::stop_token& stop) {
    std::unique_lock lock(mutex_);
    while (has_work_.wait(lock, stop, [&] { return !reads_.empty(); }) && !stop.stop_requested()) {
      std::packaged_task<HostSample()> read = std::move(reads_.front());
      reads_.pop_front();
      lock.unlock();
      read();
      lock.lock();
    }
  }

  std::mutex mutex_;
  std::condition_variable_any has_work_;
  std::deque<std::packaged_task<HostSample()>> reads_;
  std::vector<std::jthread> threads_;
};

}  // namespace shardtensor::internal
