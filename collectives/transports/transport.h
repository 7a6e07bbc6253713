#pragma once

#include <chrono>
#include <cstddef>
#include <cstdint>
#include <functional>
#include <memory>
#include <optional>
#include <string_view>
#include <vector>

#include "shardtensor/collectives/fault/control_message.h"
#include "shardtensor/collectives/fault/timeout.h"

namespace shardtensor::internal {

/// Carries contiguous messages between the ranks of a world. This is all that a CPU backend has to
/// provide. Messages with the same peer and tag keep their order. A broken connection throws
/// `kTransport`.
class Transport {
 public:
  using Request = int;

  /// A *tick* is roughly the longest that `wait` blocks.
  static constexpr std::chrono::milliseconds kTick{50};
  /// Tags below this are the transport's own.
  static constexpr uint64_t kFirstTag = 8;

  struct Traits {
    int64_t chunk_bytes;  ///< The best size for the chunks of a long message.
    int window;           ///< How many chunks to keep in flight per peer.
    /// Whether tags have 64 bits rather than 15, so that they can stand for a whole signature.
    bool has_wide_tags;
    /// The size of the longest message that is sent without a handshake. It is a multiple of 64,
    /// and 0 if there is no such message.
    int64_t eager_bytes = 0;
    /// Whether `abandon` stops a send. If not, its memory may be read until the job ends.
    bool can_cancel_sends = true;
  };

  /// A sum or a broadcast among some ranks, which are given in the same order by all of them.
  struct Collective {
    const std::vector<int>& ranks;
    /// This is set for a broadcast, which works in place in `output`. It is a position in `ranks`.
    std::optional<int> root;
    const std::byte* input;
    std::byte* output;
    int count;
    DType dtype;
  };

  Transport() = default;
  Transport(const Transport&) = delete;
  Transport& operator=(const Transport&) = delete;
  virtual ~Transport() = default;

  virtual Traits traits() const = 0;

  /// `peer` is never this rank. A message may be shorter than its receive, but not longer.
  virtual Request send(int peer, uint64_t tag, const std::byte* data, int64_t bytes) = 0;
  virtual Request receive(int peer, uint64_t tag, std::byte* data, int64_t bytes) = 0;
  /// Begins a collective of the library beneath. Only MPI's transport has those. All the ranks are
  /// known to be making this call now.
  virtual Request start_collective(const Collective& collective);
  /// Whether the first collective among these ranks is still to come. That one blocks, with no
  /// deadline, until they have all started it.
  virtual bool is_first_collective(const std::vector<int>& /*ranks*/) const { return false; }
  /// Returns true if the request is complete, which frees it, or false after a tick.
  virtual bool wait(Request request) = 0;

  // A rank calls the next three functions while it uses the same-host path instead of `wait`.
  /// Advances the pending requests, if they need that. Returns true if it should be called again
  /// soon.
  virtual bool progress() { return false; }
  /// Whether the connection is known to be broken.
  virtual bool has_lost(int /*peer*/) { return false; }
  /// Throws if the library beneath the transport has shut down.
  virtual void check_is_running() const {}

  /// Sends a control message without waiting for `peer`. Never throws.
  virtual void notify(int peer, const ControlMessage& message) = 0;
  /// Returns a control message that has arrived, or null. Never throws.
  virtual std::unique_ptr<ControlMessage> poll() = 0;

  /// Drops all requests, for the reason in `failure`. No call but the destructor may follow.
  /// Returns false if the requests' memory may still be touched.
  virtual bool abandon(const ControlMessage& failure) = 0;
  /// Returns what the program has to do after a timeout. The text is appended to the error's.
  virtual std::string_view advice() const { return {}; }
  /// Arranges for `fn` to run if the library beneath the transport is about to shut down while the
  /// transport lives.
  virtual void before_forced_end(const std::function<void()>& /*fn*/) {}
};

[[noreturn]] void fail_connection(int rank, int peer);

}  // namespace shardtensor::internal
