#pragma once

#include <absl/functional/function_ref.h>

#include <atomic>
#include <cstdint>

#include "shardtensor/collectives/transports/transport.h"

namespace shardtensor::internal {

/// What a rank shows to all others of its host, in shared memory that starts as zeros.
class alignas(128) Doorbell {
 public:
  /// For its owner: spins, then yields, then sleeps, until `is_ready` or for a tick. Meanwhile it
  /// keeps the messages of `transport` moving.
  bool wait(absl::FunctionRef<bool()> is_ready, Transport& transport, bool is_crowded);
  /// For whoever has changed something that the owner may be waiting for.
  void ring() {
    if (is_asleep_.load(std::memory_order_relaxed) != 0) wake();
  }

  /// The owner takes no more messages, and takes back the memory that it has lent.
  void close() {
    is_closed_.store(true);
    std::atomic_thread_fence(std::memory_order_seq_cst);
  }
  /// If it is not, then all that was read before this call was still on loan.
  bool is_closed() const {
    std::atomic_thread_fence(std::memory_order_acquire);
    return is_closed_.load(std::memory_order_relaxed);
  }

  /// The notices sent to the owner, which so need not ask its transport in every call.
  void count_control_message() { ++control_messages_; }
  uint64_t control_messages() const { return control_messages_.load(std::memory_order_relaxed); }

 private:
  void wake();

  std::atomic<uint32_t> is_asleep_;
  std::atomic<bool> is_closed_;
  std::atomic<uint64_t> control_messages_;
};

}  // namespace shardtensor::internal
