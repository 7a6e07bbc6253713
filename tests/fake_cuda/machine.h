#pragma once

// The state behind both doubles. Every call holds the one lock, and so does the work that it runs.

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

/// A stream's work. A step says whether it is done, and is tried again if not.
struct Queue {
  int device = 0;
  std::deque<std::function<bool()>> steps = {};
  uint64_t done = 0;
  bool is_running = false;
};

/// A place in a queue.
struct Mark {
  /// Does the work before this place, and no other that it can avoid. Says whether all is done.
  bool reach() const;

  std::shared_ptr<Queue> queue;
  uint64_t place = 0;
};

struct Machine {
  static constexpr int kGpus = 8;
  static constexpr int kPinned = -1;

  struct Block {
    size_t bytes;
    int device;
    bool is_usable;  ///< From where its allocation stands in its stream.
  };

  /// The queue of a stream, which has to be of the thread's current device.
  const std::shared_ptr<Queue>& queue_of(CUstream_st* stream, const char* call);
  /// Returns the place before the step.
  static Mark enqueue(const std::shared_ptr<Queue>& queue, std::function<bool()> step);

  const Block* block_at(const void* pointer, size_t bytes) const;
  /// Whether a GPU may touch this memory now. If not, that is a violation.
  bool may_touch(const void* pointer, size_t bytes, int device, const char* who);
  void require(bool holds, const std::string& rule);

  std::recursive_mutex mutex;
  std::map<const std::byte*, Block> blocks;
  std::map<CUstream_st*, std::shared_ptr<Queue>> streams;
  std::map<int, std::shared_ptr<Queue>> default_streams;
  std::optional<std::vector<std::string>> violations;
  DoubleControls::Counts counts;
};

/// Locks the machine for one call of the runtime or NCCL, and counts that.
class Call {
 public:
  Call();
  Machine* operator->() const { return &machine_; }

 private:
  Machine& machine_;
  std::lock_guard<std::recursive_mutex> lock_;
};

Machine& machine();

/// The thread's current GPU, once it has chosen one.
std::optional<int>& chosen_device();
int64_t& queries_by_this_thread();

void cut_off_communicators(int device);

}  // namespace shardtensor::test
