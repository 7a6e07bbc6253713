#pragma once

#include <chrono>
#include <cstdint>
#include <string>

#include "shardtensor/collectives/fault/control_message.h"
#include "shardtensor/collectives/p2p/channel.h"

namespace shardtensor::internal {

/// Decides whether a wait that drags on can still end.
///
/// After a second, the rank sends a probe to the one that it waits for. A rank passes a probe on if
/// it is blocked itself and has yet to post what the sender wants, so a probe that returns to its
/// origin has been round ranks that can never move. The last of them to block sends such a probe.
/// Probes travel on the channel that their sender is blocked on, and blocked ranks read all
/// channels. A second probe, just before the deadline, asks who is at the end of the line.
class DeadlockDetector {
 public:
  /// How long a rank goes on waiting once it knows that the job is in trouble, so that a program
  /// can catch an error and have its ranks meet in `agree`.
  static constexpr Seconds kGrace{2};

  DeadlockDetector(Channel& channel, const Channel::Context& context, const Wait& wait);

  /// Throws if the wait is hopeless or overdue.
  void tick();

 private:
  void read_probes(Channel& source);
  void pass_on(ControlMessage control_message, Channel& source);
  void send_probe(bool wants_answers);
  void check_for_trouble();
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
  int ticks_in_trouble_ = 0;
};

}  // namespace shardtensor::internal
