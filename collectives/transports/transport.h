#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <string_view>

#include "shardtensor/collectives/fault/control_message.h"
#include "shardtensor/collectives/fault/timeout.h"

namespace shardtensor::internal {

/// Contiguous messages between the ranks of a world: all that a CPU backend has to provide.
/// Messages with one peer and tag keep their order. A broken connection throws `kTransport`.
class Transport {
 public:
  using Request = int;

  /// How long `wait` blocks at most, give or take.
  static constexpr std::chrono::milliseconds kTick{50};
  /// Tags below this are the transport's own.
  static constexpr uint64_t kFirstTag = 8;

  struct Traits {
    int64_t chunk_bytes;  ///< The best size for the pieces of a long message.
    int window;           ///< How many of them to keep in flight per peer.
    /// Tags have 64 bits rather than 15, so they can stand for a whole signature.
    bool has_wide_tags;
    /// The longest message that leaves without a handshake, in multiples of 64; 0 if none does.
    int64_t eager_bytes = 0;
  };

  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  virtual Traits traits() const = 0;

  /// `peer` is never this rank. A message may be shorter than its receive, but not longer.
  virtual Request send(int peer, uint64_t tag, const std::byte* data, int64_t bytes) = 0;
  virtual Request receive(int peer, uint64_t tag, std::byte* data, int64_t bytes) = 0;
  /// True if the request is complete, which ends it; false after a tick.
  virtual bool wait(Request request) = 0;

  // For a rank that is waiting on the same-host path instead.
  /// Moves requests on, if they need that. True if it should be called again soon.
  virtual bool progress() { return false; }
  /// Whether the connection is known to be broken.
  virtual bool has_lost(int /*peer*/) { return false; }
  /// Throws if what carries the transport has ended.
  virtual void check_is_running() const {}

  /// Sends a notice without waiting for `peer`. Never throws.
  virtual void notify(int peer, const ControlMessage& control_message) = 0;
  /// A notice that has arrived, if any. Never throws.
  virtual std::unique_ptr<ControlMessage> poll() = 0;

  /// Drops all requests, for the reason in `failure`. No call but the destructor may follow. False
  /// if their memory may still be touched.
  virtual bool abandon(const ControlMessage& failure) = 0;
  /// What the program has to do after a timeout, to follow the error's own text.
  virtual std::string_view advice() const { return {}; }
  /// Has `fn` called if what carries the transport is about to end while the transport lives.
  virtual void before_forced_end(const std::function<void()>& /*fn*/) {}
};

[[noreturn]] void fail_connection(int rank, int peer);

}  // namespace shardtensor::internal
