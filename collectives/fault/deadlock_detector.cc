#include "shardtensor/collectives/fault/deadlock_detector.h"

#include <algorithm>
#include <string>
#include <utility>

#include "shardtensor/base/util/fail.h"

namespace shardtensor::internal {
namespace {

constexpr Seconds kBeforeProbing{1};
constexpr Seconds kForAnswers{1.5};
// A longer one means that this process was suspended, and likely the whole job.
constexpr Seconds kLongestTick{1};

}  // namespace

DeadlockDetector::DeadlockDetector(Channel& channel, const Channel::Context& context,
                                   const Wait& wait)
    : channel_(channel), context_(context), wait_(wait), id_(++channel.siblings().long_waits) {}

void DeadlockDetector::tick() {
  for (Channel* sibling : channel_.siblings().watched) {
    if (sibling != &channel_) read_probes(*sibling);
  }
  read_probes(channel_);
  if (channel_.fatal_control_message() != nullptr) throw Error(ErrorCode::kTransport, "");
  check_for_trouble();

  const auto now = std::chrono::steady_clock::now();
  const Seconds waited = waited_ +=
      std::min<Seconds>(now - std::exchange(last_tick_, now), kLongestTick);
  if (waited >= context_.timeout) time_out();
  if (!has_probed_ && waited >= kBeforeProbing) {
    has_probed_ = true;
    if (Trace* trace = channel_.siblings().trace.get()) {
      trace->mark("wait", context_.operation, {{"for_rank", wait_.peer}});
    }
    send_probe(/*wants_answers=*/false);
  }
  if (!has_asked_ && waited >= std::max(context_.timeout / 2, context_.timeout - kForAnswers)) {
    has_asked_ = true;
    send_probe(/*wants_answers=*/true);
  }
}

void DeadlockDetector::read_probes(Channel& source) {
  for (const ControlMessage& control_message : source.read_control_messages()) {
    if (control_message.kind == ControlMessage::Kind::kProbe) {
      if (!source.has_posted_for(control_message.probe.last)) pass_on(control_message, source);
    } else if (control_message.probe.id == id_ &&
               control_message.probe.hops > furthest_answer_.hops) {
      furthest_answer_ = control_message.probe;
    }
  }
}

void DeadlockDetector::pass_on(ControlMessage control_message, Channel& source) {
  Probe& probe = control_message.probe;
  if (probe.last.call != wait_.call) {
    control_message.set_text(
        channel_.recent_calls().explain(wait_.call, probe.last.call, probe.last.rank));
  }
  if (control_message.origin == wait_.rank) {
    if (probe.id == id_) end_deadlock(control_message.text.data());
    return;
  }
  // A rank that has yet to send its own probe would only double the work.
  if (!has_probed_ && !probe.wants_answers) return;
  if (++probe.hops > 2 * channel_.size()) return;
  probe.last = wait_;
  if (probe.wants_answers) {
    source.notify(control_message.origin, {.kind = ControlMessage::Kind::kAnswer, .probe = probe});
  } else if (probe.is_from_control && !channel_.is_control()) {
    // The origin is the one to fail, and a mesh is less of a loss than the world.
    control_message.origin = wait_.rank;
    probe.id = id_;
    probe.is_from_control = false;
  }
  channel_.notify(wait_.peer, control_message);
}

void DeadlockDetector::send_probe(bool wants_answers) {
  if (channel_.siblings().is_checking_consistency) {
    const Error reason(ErrorCode::kMismatch,
                       absl::StrFormat("it went on to %s without making this call; make the same "
                                       "calls on every rank",
                                       context_.operation));
    for (Channel* sibling : channel_.siblings().watched) sibling->tell_of_halt(wait_.peer, reason);
  }
  channel_.notify(wait_.peer, {.kind = ControlMessage::Kind::kProbe,
                               .origin = wait_.rank,
                               .probe = {id_, 0, channel_.is_control(), wants_answers, wait_}});
}

// Neither kind of trouble is final at once: what the peer sent before may still be on its way. One
// mesh's failure is none for another.
void DeadlockDetector::check_for_trouble() {
  const Channel::Siblings& siblings = channel_.siblings();
  const ControlMessage* failure = nullptr;
  for (const Channel* sibling : siblings.watched) {
    const ControlMessage* heard = sibling->fatal_control_message();
    if (heard != nullptr && heard->kind == ControlMessage::Kind::kFailure &&
        !sibling->has_failed() && (sibling->is_control() || channel_.is_control())) {
      failure = heard;
    }
  }
  if (failure == nullptr && !siblings.departed.contains(wait_.peer)) return;
  if (++ticks_in_trouble_ * Transport::kTick < std::min(kGrace, context_.timeout / 2)) return;
  if (failure != nullptr) throw channel_.error_in(*failure);
  fail(ErrorCode::kTransport,
       "rank %d is waiting for rank %d, which has left the job; make this call on every rank",
       wait_.rank, wait_.peer);
}

// The ranks may be waiting on several channels, each with a message that must not be taken later.
void DeadlockDetector::end_deadlock(const std::string& difference) const {
  const Error error(ErrorCode::kMismatch,
                    !difference.empty()
                        ? difference
                        : absl::StrFormat("ranks %d and %d wait for each other; make the same "
                                          "calls, in the same order, on every rank",
                                          wait_.rank, wait_.peer));
  channel_.declare(error, /*ends_all_meshes=*/true);
  throw Error(error);
}

void DeadlockDetector::time_out() const {
  const Wait& last = furthest_answer_.last;
  const std::string line =
      furthest_answer_.hops == 0
          ? std::to_string(wait_.peer)
          : absl::StrFormat("%d, which is held up in turn: rank %d is in %s, waiting for rank %d",
                            wait_.peer, last.rank, describe_call(last.call), last.peer);
  fail(ErrorCode::kTimeout,
       "rank %d timed out after %g s waiting for rank %s; make sure that every rank makes this "
       "call, or raise the timeout (SHARDTENSOR_TIMEOUT, in seconds)",
       wait_.rank, context_.timeout.count(), line);
}

}  // namespace shardtensor::internal
