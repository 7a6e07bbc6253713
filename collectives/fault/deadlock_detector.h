#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "shardtensor/collectives/fault/control_message.h"
#include "shardtensor/collectives/p2p/channel.h"

namespace shardtensor::internal {

/// Decides whether a long wait can still end.
///
/// After a second, the rank sends a probe to the rank that it waits for. A rank passes a probe on
/// if it is blocked itself and has not yet posted what the sender wants. So a probe that returns to
/// its origin has gone round a cycle of ranks that can never move, and the last of them to block
/// sends such a probe. Probes travel on the channel that their sender is blocked on, and blocked
/// ranks read all channels.
///
/// Just before the deadline, a second probe asks which rank is at the end of the chain of waits.
class DeadlockDetector {
 public:
  /// How long a rank goes on waiting once it knows that another has failed or left. The delay lets
  /// a program catch an error and bring its ranks together in `agree`.
  static constexpr Seconds kGrace{2};

  DeadlockDetector(Channel& channel, const Channel::Context& context, const Wait& wait);

  /// Is called after each tick of the wait. Throws if the wait cannot end, or is past its deadline.
  void tick();

 private:
  void read_probes(Channel& source);
  void pass_on(ControlMessage message, Channel& source);
  void send_probe(bool wants_answers);
  void check_for_failures();
  [[noreturn]] void end_deadlock(const std::string& difference) const;
  [[noreturn]] void time_out() const;

  Channel& channel_;
  Channel::Context context_;
  Wait wait_;
  uint64_t id_;
  std::chrono::steady_clock::time_point last_tick_ = std::chrono::steady_clock::now();
  Seconds waited_ = Transport::kTick;
  bool has_probed_ = false;
  bool has_asked_ = false;
  Probe furthest_answer_;
  int ticks_since_failure_ = 0;
};

}  // namespace shardtensor::internal
