#pragma once

#include <absl/functional/function_ref.h>

#include <atomic>
#include <cstdint>

#include "shardtensor/collectives/transports/transport.h"

namespace shardtensor::internal {

/// The flags through which the other ranks of a host wake a rank, and see its state. They are in
/// shared memory that starts as zeros.
class alignas(128) Doorbell {
 public:
  /// Blocks the doorbell's owner until `is_ready`, or for one tick. It spins, then yields, then
  /// sleeps, and meanwhile keeps the messages of `transport` moving.
  bool wait(absl::FunctionRef<bool()> is_ready, Transport& transport, bool is_oversubscribed);
  /// Wakes the owner. A rank calls this after changing something that the owner may be waiting for.
  void ring() {
    if (is_asleep_.load(std::memory_order_relaxed) != 0) wake();
  }

  /// Says that the owner takes no more messages, and that peers may no longer read its regions.
  void close() {
    is_closed_.store(true);
    std::atomic_thread_fence(std::memory_order_seq_cst);
  }
  /// If this returns false, all that the caller read of the owner's regions before the call was
  /// valid.
  bool is_closed() const {
    std::atomic_thread_fence(std::memory_order_acquire);
    return is_closed_.load(std::memory_order_relaxed);
  }

  /// Counts a control message sent to the owner. The count saves the owner from polling its
  /// transport in every call.
  void count_control_message() { ++control_messages_; }
  uint64_t control_messages() const { return control_messages_.load(std::memory_order_relaxed); }

 private:
  void wake();

  std::atomic<uint32_t> is_asleep_;
  std::atomic<bool> is_closed_;
  std::atomic<uint64_t> control_messages_;
};

}  // namespace shardtensor::internal
