#pragma once

// The fakes of CUDA and NCCL share this state. Every call holds its one lock, and so does the work
// that the call runs.

#include <cstddef>
#include <cstdint>
#include <deque>
#include <functional>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <string>
#include <vector>

#include "tests/fake_cuda/controls.h"

namespace shardtensor::test {

/// A queue holds a stream's work. Each step returns whether it is done, and is tried again if not.
struct Queue {
  int device = 0;
  std::deque<std::function<bool()>> steps = {};
  uint64_t done = 0;
  bool is_running = false;
};

/// This struct marks a position in a queue.
struct QueuePosition {
  /// Runs the work before this position, and as little other work as it can. Returns whether all of
  /// that work is done.
  bool reach() const;

  std::shared_ptr<Queue> queue;
  uint64_t place = 0;
};

struct Machine {
  static constexpr int kGpus = 8;
  static constexpr int kPinned = -1;

  struct Allocation {
    size_t bytes;
    int device;
    bool is_usable;  ///< The memory becomes usable when its stream reaches the allocation.
  };

  /// Returns the queue of a stream, which has to belong to the thread's current device.
  const std::shared_ptr<Queue>& queue_of(CUstream_st* stream, const char* call);
  /// Appends a step to a queue, and returns the position before that step.
  static QueuePosition enqueue(const std::shared_ptr<Queue>& queue, std::function<bool()> step);

  const Allocation* allocation_at(const void* pointer, size_t bytes) const;
  /// Returns whether a GPU may touch this memory now, and reports a violation if not.
  bool may_touch(const void* pointer, size_t bytes, int device, const char* who);
  void require(bool holds, const std::string& rule);

  std::recursive_mutex mutex;
  std::map<const std::byte*, Allocation> allocations;
  std::map<CUstream_st*, std::shared_ptr<Queue>> streams;
  std::map<int, std::shared_ptr<Queue>> default_streams;
  std::optional<std::vector<std::string>> violations;
  FakeControls::Counts counts;
};

/// A `Call` locks the machine for one call of the runtime or NCCL, and counts that call.
class Call {
 public:
  Call();
  Machine* operator->() const { return &machine_; }

 private:
  Machine& machine_;
  std::lock_guard<std::recursive_mutex> lock_;
};

Machine& machine();

/// Returns the thread's current GPU, once the thread has chosen one.
std::optional<int>& chosen_device();
int64_t& queries_by_this_thread();

void disconnect_communicators(int device);

}  // namespace shardtensor::test
