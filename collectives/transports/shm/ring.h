#pragma once

#include <algorithm>
#include <atomic>
#include <cstddef>
#include <cstdint>

namespace shardtensor::internal {

/// A number in shared memory, which one process writes. It is alone in the two cache lines that
/// processors fetch together.
struct alignas(128) SharedCount {
  std::atomic<uint64_t> value;
};

/// One end of a queue from one process to another, in shared memory that starts as zeros. Messages
/// are numbered from 0, and stay in their slots until the reader releases them.
class Ring {
 public:
  static constexpr int kSlots = 4;

  /// Returns the memory that a ring needs. `slot_bytes` is a multiple of 128.
  static int64_t bytes_for(int64_t slot_bytes) { return kCount + kSlots * (kCount + slot_bytes); }

  Ring() = default;
  Ring(std::byte* memory, int64_t slot_bytes) : memory_(memory), pitch_(kCount + slot_bytes) {}

  /// `next` is the number of the message that this end writes or reads next, and `slot` is its
  /// memory.
  uint64_t next() const { return next_; }
  std::byte* slot() const { return stamped_slot() + kCount; }

  // The writer calls the following functions.
  bool is_released(uint64_t message) {
    if (released_ <= message) released_ = count_at(memory_).load(std::memory_order_acquire);
    return released_ > message;
  }
  /// Takes the reader's `next` from a message that the reader sent, which saves fetching the shared
  /// count.
  void note_released(uint64_t released) { released_ = std::max(released_, released); }
  bool has_room() { return next_ < kSlots || is_released(next_ - kSlots); }
  void publish() {
    count_at(stamped_slot()).store(next_ + 1, std::memory_order_release);
    ++next_;
  }
  /// Pulls the next slot's first `bytes` out of the reader's cache now, while there is time.
  void warm_up(int64_t bytes) {
    if (!has_room()) return;
    take_line(stamped_slot());
    for (int64_t at = 0; at < std::min(bytes, kMostPrefetched); at += kLine) take_line(slot() + at);
  }

  // The reader calls the following functions.
  bool has_message() const {
    return count_at(stamped_slot()).load(std::memory_order_acquire) > next_;
  }
  void prefetch(int64_t bytes) const {
    take_line(memory_);
    for (int64_t at = 0; at < std::min(bytes, kMostPrefetched); at += kLine)
      __builtin_prefetch(slot() + at);
  }
  void release() { count_at(memory_).store(++next_, std::memory_order_release); }

 private:
  static constexpr int64_t kCount = sizeof(SharedCount);
  static constexpr int64_t kLine = 64;
  static constexpr int64_t kMostPrefetched = 4 << 10;

  static void take_line(const std::byte* line) {
#ifdef __x86_64__
    asm volatile("prefetchw %0" : : "m"(*line));
#else
    __builtin_prefetch(line, 1);
#endif
  }
  static std::atomic<uint64_t>& count_at(std::byte* memory) {
    return reinterpret_cast<SharedCount*>(memory)->value;
  }
  std::byte* stamped_slot() const { return memory_ + kCount + next_ % kSlots * pitch_; }

  std::byte* memory_ = nullptr;
  int64_t pitch_ = 0;
  uint64_t next_ = 0;
  uint64_t released_ = 0;  // The reader's count, as the writer last saw it.
};

}  // namespace shardtensor::internal
