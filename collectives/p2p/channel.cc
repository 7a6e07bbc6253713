#include "shardtensor/collectives/p2p/channel.h"

#include <algorithm>
#include <atomic>
#include <thread>
#include <tuple>
#include <utility>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/fork.h"
#include "shardtensor/collectives/fault/deadlock_detector.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/collectives/p2p/exchange.h"
#include "shardtensor/collectives/transports/shm/shm_context.h"

namespace shardtensor::internal {
namespace {

// Control messages pile up at a rank that does not communicate, so a rank announces only this many
// rejections. The next header still reveals a later one that a rank made alone.
constexpr int kMostRejections = 256;
constexpr size_t kMostFaultsKept = 64;
constexpr int kMillisecondsToCompare = 300;

std::atomic<int> worlds_missing_a_rank = 0;

}  // namespace

struct Channel::Pending {
  explicit Pending(LinkState& link_state) : exchange(link_state) {}
  Context context;
  Exchange exchange;
};

Channel::Channel(std::unique_ptr<Transport> transport, int rank, int size,
                 std::shared_ptr<RankState> rank_state, std::shared_ptr<const ShmContext> shm)
    : transport_(std::move(transport)),
      shm_(std::move(shm)),
      links_(*transport_, shm_.get(), rank, size),
      recent_calls_(rank),
      rank_state_(std::move(rank_state)),
      is_control_(rank_state_->watched.empty()),
      fork_depth_(fork_depth()) {
  rank_state_->watched.push_back(this);
}

Channel::~Channel() { close(); }

void Channel::RankState::set_missing_a_rank(bool is_missing) {
  if (std::exchange(is_missing_a_rank, is_missing) != is_missing) {
    worlds_missing_a_rank += is_missing ? 1 : -1;
  }
}

bool Channel::has_lost_a_rank() { return worlds_missing_a_rank > 0; }

bool Channel::is_inherited() const { return fork_depth_ != fork_depth(); }

// A forked child has its parent's sockets and shared memory, so peers would take any use of them,
// even closing them, for the parent's. The child also lacks the threads that a transport's
// destructor would join.
void Channel::disown() {
  if (transport_ == nullptr) return;
  keep_forever(std::tuple(std::move(transport_), std::move(shm_), std::exchange(pending_, {})));
  failure_.emplace(ErrorCode::kUnavailable,
                   "this process is the child of a fork, and so no rank of the job; communicate "
                   "in the parent");
}

// A job of one rank sends nothing, so a forked child may go on using it.
void Channel::disown_if_inherited() {
  if (is_inherited() && size() > 1) disown();
}

void Channel::refuse_after_failure(const char* operation) {
  disown_if_inherited();
  if (!failure_) return;
  fail(failure_->code(), "%s: cannot communicate after an earlier error: %s", operation,
       failure_->what());
}

void Channel::check(const char* operation) {
  refuse_after_failure(operation);
  read_control_messages();
  if (fatal_control_message() != nullptr) fail_operation({operation}, {ErrorCode::kTransport, ""});
}

void Channel::count_streams_with(const std::vector<int>& members) {
  for (const int peer : members) {
    ++links_.to[peer].streams;
    ++links_.from[peer].streams;
  }
}

uint64_t Channel::start(const Context& context, const Header& header, const P2POps& ops) {
  refuse_after_failure(context.operation);
  finish_other_channels();
  try {
    recent_calls_.add(header);
    if (shm_ != nullptr) transport_->check_is_running();
    if (shm_ == nullptr || !shm_->is_whole_world() ||
        shm_->doorbell().control_messages() != control_messages_read_)
      read_control_messages();
    if (fatal_control_message() != nullptr) throw Error(ErrorCode::kTransport, "");
    // A small send to a rank that has left would succeed unnoticed, so this checks first.
    for (size_t send = 0; !rank_state_->departed.empty() && send < ops.sends.size(); ++send) {
      if (rank_state_->departed.contains(ops.sends[send].peer)) {
        fail(ErrorCode::kTransport,
             "rank %d has data for rank %d, which has left the job; make this call on every rank",
             rank(), ops.sends[send].peer);
      }
    }
    if (spare_.empty()) spare_.push_back(std::make_unique<Pending>(links_));
    pending_.push_back(std::move(spare_.back()));
    spare_.pop_back();
    pending_.back()->context = context;
    pending_.back()->exchange.start(header, ops, context.waits_at_once);
  } catch (const std::exception&) {
    fail_operation(context, current_error());
  }
  return finished_ + pending_.size();
}

// Peers may need this rank to finish a pending exchange before they can join the next operation,
// and the rank cannot do that while it waits on another channel.
void Channel::finish_other_channels() {
  Channel* other = std::exchange(rank_state_->latest, this);
  if (other == nullptr || other == this) return;
  try {
    other->wait(other->finished_ + other->pending_.size());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): that exchange's own wait throws it.
  }
}

void Channel::wait(uint64_t request) {
  while (finished_ < request) {
    disown_if_inherited();
    if (failure_) throw Error(*failure_);
    Pending& pending = *pending_.front();
    try {
      const Traffic moved = pending.exchange.finish(
          [&](absl::FunctionRef<bool()> attempt) { await(pending, attempt); });
      if (!pending.context.is_metadata) rank_state_->traffic += moved;
    } catch (const HeaderMismatch& mismatch) {
      fail_operation(pending.context, explain(mismatch));
    } catch (const std::exception&) {
      fail_operation(pending.context, current_error());
    }
    last_rejection_.reset();
    spare_.push_back(std::move(pending_.front()));
    pending_.erase(pending_.begin());
    ++finished_;
  }
}

void Channel::await(const Pending& pending, absl::FunctionRef<bool()> attempt) {
  if (attempt()) return;
  DeadlockDetector detector(*this, pending.context, pending.exchange.current_wait());
  do {
    detector.tick();
  } while (!attempt());
}

std::vector<ControlMessage> Channel::read_control_messages() {
  disown_if_inherited();
  std::vector<ControlMessage> probes;
  const auto is_over = [&] {
    return failure_ || (!faults_.empty() && faults_.back().kind == ControlMessage::Kind::kFailure);
  };
  while (!is_over()) {
    const std::unique_ptr<ControlMessage> message = transport_->poll();
    if (message == nullptr) break;
    ++control_messages_read_;
    message->text.back() = '\0';
    if (message->kind == ControlMessage::Kind::kDeparture) {
      rank_state_->departed.insert(message->origin);
    } else if (message->kind == ControlMessage::Kind::kFailure ||
               message->kind == ControlMessage::Kind::kRejection) {
      if (faults_.size() == kMostFaultsKept) faults_.erase(faults_.begin());
      faults_.push_back(*message);
    } else {
      probes.push_back(*message);
    }
  }
  // The probes are compared last, since a failure that has also arrived happened earlier and takes
  // precedence.
  for (const ControlMessage& probe : probes) {
    const Wait& wait = probe.probe.last;
    const std::optional<std::string> difference = recent_calls_.contradiction(wait.call, wait.rank);
    if (!difference || is_over()) continue;
    declare_failure({ErrorCode::kMismatch, *difference}, /*ends_all_meshes=*/false);
  }
  if (is_over()) probes.clear();
  return probes;
}

const ControlMessage* Channel::fatal_control_message() const {
  const auto found = std::ranges::find_if(faults_, [&](const ControlMessage& message) {
    // A rejection is fatal once this rank has gone past it without rejecting too.
    return message.kind == ControlMessage::Kind::kFailure ||
           (links_.rejections[message.origin] < message.rejections &&
            links_.streams_with(message.origin) > message.streams);
  });
  return found == faults_.end() ? nullptr : &*found;
}

Error Channel::error_in(const ControlMessage& message) const {
  return {message.code,
          message.origin == rank()
              ? message.text.data()
              : absl::StrFormat("rank %d failed: %s", message.origin, message.text.data())};
}

bool Channel::has_posted_for(const Wait& wait) const {
  if (wait.stream >= (wait.is_send ? links_.from : links_.to)[wait.rank].streams) return false;
  return std::ranges::none_of(pending_, [&](const std::unique_ptr<Pending>& pending) {
    return pending->exchange.holds_up(wait);
  });
}

Error Channel::explain(const HeaderMismatch& mismatch) {
  const auto& [ours, theirs, peer] = mismatch;
  const std::string difference = recent_calls_.explain(ours, theirs, peer);
  if (last_rejection_ && ours.history != theirs.history) {
    return {last_rejection_->code(),
            absl::StrFormat("rank %d fell out of step through an error (%s), and now %s", rank(),
                            last_rejection_->what(), difference)};
  }
  if (ours.history != theirs.history && !recent_calls_.contradiction(theirs, peer)) {
    // The ranks diverged at an earlier call. Given the calls before this one, the peer can say how.
    for (const Header& call : recent_calls_.leading_to(ours)) {
      notify(peer, {.kind = ControlMessage::Kind::kAnswer,
                    .probe = {.last = {.rank = rank(), .call = call}}});
    }
    for (int step = 0; step < kMillisecondsToCompare && fatal_control_message() == nullptr;
         ++step) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      read_control_messages();
    }
  }
  return {ErrorCode::kMismatch, difference};
}

void Channel::fail_operation(const Context& context, const Error& caught) {
  // A peer's control message explains more than the broken connection that follows it.
  read_control_messages();
  const ControlMessage* reported = fatal_control_message();
  const bool is_unreported =
      reported == nullptr || reported->kind != ControlMessage::Kind::kFailure;
  if (reported == nullptr && caught.code() == ErrorCode::kTransport)
    reported = failure_on_any_channel();
  const Error cause = reported != nullptr ? error_in(*reported) : caught;
  std::string text = absl::StrFormat("%s: %s", context.operation, cause.what());
  ControlMessage message =
      reported != nullptr
          ? *reported
          : make_control_message(ControlMessage::Kind::kFailure, {cause.code(), text});
  message.kind = ControlMessage::Kind::kFailure;
  if (cause.code() == ErrorCode::kTimeout) text += transport_->advice();
  failure_.emplace(cause.code(), text);
  shut_down(message, is_unreported);
  for (Channel* other : rank_state_->watched) {
    if (!message.ends_all_meshes || other->is_control_ || other->failure_) continue;
    other->failure_ = failure_;
    other->shut_down(message, /*tell_others=*/true);
  }
  throw Error(*failure_);
}

void Channel::reject(const std::vector<int>& members, const Error& error) {
  for (const int peer : members) ++links_.rejections[peer];
  last_rejection_ = error;
  if (failure_ || ++rejections_announced_ > kMostRejections) return;
  ControlMessage message = make_control_message(ControlMessage::Kind::kRejection, error);
  for (const int peer : members) {
    message.streams = links_.streams_with(peer);
    message.rejections = links_.rejections[peer];
    notify(peer, message);
  }
}

void Channel::skip(const std::vector<int>& members, const char* operation) {
  for (const int peer : members) ++links_.rejections[peer];
  if (!last_rejection_)
    last_rejection_.emplace(ErrorCode::kMismatch, operation + std::string(" threw"));
}

void Channel::announce_halt(int peer, const Error& reason) {
  if (!is_for_gpus_ || failure_) return;
  ControlMessage message = make_control_message(ControlMessage::Kind::kRejection, reason);
  message.streams = links_.streams_with(peer);
  message.rejections = ((error_count_resets_ + 1) << 32) - 1;
  notify(peer, message);
}

// The counts jump past any value that a control message still on its way can carry.
void Channel::reset_error_counts() {
  std::ranges::fill(links_.rejections, ++error_count_resets_ << 32);
  last_rejection_.reset();
  rejections_announced_ = 0;
  read_control_messages();
}

void Channel::abort(const Error& error) {
  disown_if_inherited();
  if (failure_) return;
  failure_ = error;
  shut_down(make_control_message(ControlMessage::Kind::kFailure, error), /*tell_others=*/true);
}

void Channel::declare_failure(const Error& error, bool ends_all_meshes) {
  faults_.push_back(make_control_message(ControlMessage::Kind::kFailure, error));
  faults_.back().ends_all_meshes = ends_all_meshes;
  notify_all(faults_.back());
}

const ControlMessage* Channel::failure_on_any_channel() {
  for (Channel* other : rank_state_->watched) {
    other->read_control_messages();
    const ControlMessage* reported = other->fatal_control_message();
    if (reported != nullptr && reported->kind == ControlMessage::Kind::kFailure) return reported;
  }
  return nullptr;
}

void Channel::close() {
  if (is_inherited()) disown();
  if (!pending_.empty()) abort({ErrorCode::kTransport, "it left the job amid an exchange"});
  if (!failure_) failure_.emplace(ErrorCode::kUnavailable, "its job has ended");
  if (rank_state_->latest == this) rank_state_->latest = nullptr;
  std::erase(rank_state_->watched, this);
  if (shm_ != nullptr) std::exchange(shm_, nullptr)->doorbell().close();
  links_.shm = nullptr;
  transport_.reset();
}

void Channel::shut_down(const ControlMessage& reason, bool tell_others) {
  if (reason.code == ErrorCode::kTimeout) rank_state_->set_missing_a_rank(true);
  if (rank_state_->trace)
    rank_state_->trace->mark("error", "failure", {{"message", failure_->what()}});
  if (tell_others) notify_all(reason);
  if (!transport_->abandon(reason)) {
    // The exchanges are leaked on purpose, since the transport may touch their memory at any later
    // time.
    for (std::unique_ptr<Pending>& pending : pending_) {
      pending->exchange.keep_memory_alive();
      std::ignore = pending.release();
    }
  }
  // The doorbell closes last, so that a local peer that finds it closed has already been told why.
  if (shm_ != nullptr) shm_->doorbell().close();
  pending_.clear();
}

void Channel::notify(int peer, const ControlMessage& message) {
  if (peer == rank() || is_inherited()) return;
  if (shm_ != nullptr && shm_->shm_peer(peer) != nullptr)
    shm_->shm_peer(peer)->doorbell->count_control_message();
  try {
    transport_->notify(peer, message);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // No memory is left for the message. The peer finds out from the next header, or at its
    // deadline.
  }
}

void Channel::notify_all(const ControlMessage& message) {
  for (int peer = 0; peer < size(); ++peer) notify(peer, message);
}

ControlMessage Channel::make_control_message(ControlMessage::Kind kind, const Error& error) const {
  ControlMessage message = {.kind = kind, .code = error.code(), .origin = rank()};
  message.set_text(error.what());
  return message;
}

}  // namespace shardtensor::internal
