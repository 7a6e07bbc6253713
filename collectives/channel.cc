#include "shardtensor/collectives/channel.h"

#include <algorithm>
#include <atomic>
#include <thread>
#include <tuple>
#include <utility>

#include "shardtensor/base/fail.h"
#include "shardtensor/base/fork.h"
#include "shardtensor/collectives/exchange.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/collectives/same_host/neighbourhood.h"
#include "shardtensor/collectives/watch.h"

namespace shardtensor::internal {
namespace {

// Notices pile up at a rank that does not communicate. Past this many, the next header still gives
// a lone rejection away.
constexpr int kMostRejections = 256;
constexpr size_t kMostFaultsKept = 64;
constexpr int kMillisecondsToCompare = 300;

std::atomic<int> worlds_missing_a_rank = 0;

}  // namespace

struct Channel::Pending {
  explicit Pending(Wire& wire) : exchange(wire) {}
  Context context;
  Exchange exchange;
};

Channel::Channel(std::unique_ptr<Transport> transport, int rank, int size,
                 std::shared_ptr<Siblings> siblings, std::shared_ptr<const Neighbourhood> host)
    : transport_(std::move(transport)),
      host_(std::move(host)),
      wire_(*transport_, host_.get(), rank, size),
      recent_calls_(rank),
      siblings_(std::move(siblings)),
      is_control_(siblings_->watched.empty()),
      fork_depth_(fork_depth()) {
  siblings_->watched.push_back(this);
}

Channel::~Channel() { close(); }

void Channel::Siblings::set_missing_a_rank(bool is_missing) {
  if (std::exchange(is_missing_a_rank, is_missing) != is_missing) {
    worlds_missing_a_rank += is_missing ? 1 : -1;
  }
}

bool Channel::has_lost_a_rank() { return worlds_missing_a_rank > 0; }

bool Channel::is_inherited() const { return fork_depth_ != fork_depth(); }

// A forked child has its parent's sockets and shared memory, so any use of them, even hanging up,
// would be taken for the parent's. It has none of the threads that a transport would join.
void Channel::disown() {
  if (transport_ == nullptr) return;
  keep_forever(std::tuple(std::move(transport_), std::move(host_), std::exchange(pending_, {})));
  failure_.emplace(ErrorCode::kUnavailable,
                   "this process is the child of a fork, and so no rank of the job; communicate "
                   "in the parent");
}

// A job of one rank sends nothing, so a child may go on with it.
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
  read_notices();
  if (fatal_notice() != nullptr) fail_operation({operation}, {ErrorCode::kTransport, ""});
}

void Channel::count_streams_with(const std::vector<int>& members) {
  for (const int peer : members) {
    ++wire_.to[peer].streams;
    ++wire_.from[peer].streams;
  }
}

uint64_t Channel::start(const Context& context, const Header& header, const Batch& batch) {
  refuse_after_failure(context.operation);
  take_turn();
  try {
    recent_calls_.add(header);
    if (host_ != nullptr) transport_->check_is_running();
    if (host_ == nullptr || !host_->is_whole_world() || host_->door().notices() != notices_read_)
      read_notices();
    if (fatal_notice() != nullptr) throw Error(ErrorCode::kTransport, "");
    // A small message would leave all the same.
    for (size_t send = 0; !siblings_->departed.empty() && send < batch.sends.size(); ++send) {
      if (siblings_->departed.contains(batch.sends[send].peer)) {
        fail(ErrorCode::kTransport,
             "rank %d has data for rank %d, which has left the job; make this call on every rank",
             rank(), batch.sends[send].peer);
      }
    }
    if (spare_.empty()) spare_.push_back(std::make_unique<Pending>(wire_));
    pending_.push_back(std::move(spare_.back()));
    spare_.pop_back();
    pending_.back()->context = context;
    pending_.back()->exchange.start(header, batch, context.waits_at_once);
  } catch (const std::exception&) {
    fail_operation(context, current_error());
  }
  return finished_ + pending_.size();
}

// Peers may need this rank to finish a pending exchange before they can join the next operation,
// and it cannot while it waits on another channel.
void Channel::take_turn() {
  Channel* other = std::exchange(siblings_->latest, this);
  if (other == nullptr || other == this) return;
  try {
    other->wait(other->finished_ + other->pending_.size());
  } catch (const Error&) {  // NOLINT(bugprone-empty-catch): that exchange's own wait throws it.
  }
}

void Channel::wait(uint64_t ticket) {
  while (finished_ < ticket) {
    disown_if_inherited();
    if (failure_) throw Error(*failure_);
    Pending& pending = *pending_.front();
    try {
      const Traffic moved = pending.exchange.finish(
          [&](absl::FunctionRef<bool()> attempt) { await(pending, attempt); });
      if (!pending.context.is_metadata) siblings_->traffic += moved;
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
  Watch watch(*this, pending.context, pending.exchange.current_wait());
  do {
    watch.tick();
  } while (!attempt());
}

std::vector<Notice> Channel::read_notices() {
  disown_if_inherited();
  std::vector<Notice> probes;
  const auto is_over = [&] {
    return failure_ || (!faults_.empty() && faults_.back().kind == Notice::Kind::kFailure);
  };
  while (!is_over()) {
    const std::unique_ptr<Notice> notice = transport_->poll();
    if (notice == nullptr) break;
    ++notices_read_;
    notice->text.back() = '\0';
    if (notice->kind == Notice::Kind::kFarewell) {
      siblings_->departed.insert(notice->origin);
    } else if (notice->kind == Notice::Kind::kFailure || notice->kind == Notice::Kind::kRejection) {
      if (faults_.size() == kMostFaultsKept) faults_.erase(faults_.begin());
      faults_.push_back(*notice);
    } else {
      probes.push_back(*notice);
    }
  }
  // Last, since a failure that has come as well is the earlier news.
  for (const Notice& probe : probes) {
    const Wait& wait = probe.probe.last;
    const std::optional<std::string> difference = recent_calls_.contradiction(wait.call, wait.rank);
    if (!difference || is_over()) continue;
    declare({ErrorCode::kMismatch, *difference}, /*ends_all_meshes=*/false);
  }
  if (is_over()) probes.clear();
  return probes;
}

const Notice* Channel::fatal_notice() const {
  const auto found = std::ranges::find_if(faults_, [&](const Notice& notice) {
    // A rejection is fatal once this rank has gone past it without rejecting too.
    return notice.kind == Notice::Kind::kFailure ||
           (wire_.rejections[notice.origin] < notice.rejections &&
            wire_.streams_with(notice.origin) > notice.streams);
  });
  return found == faults_.end() ? nullptr : &*found;
}

Error Channel::error_in(const Notice& notice) const {
  return {notice.code,
          notice.origin == rank()
              ? notice.text.data()
              : absl::StrFormat("rank %d failed: %s", notice.origin, notice.text.data())};
}

bool Channel::has_posted_for(const Wait& wait) const {
  if (wait.stream >= (wait.is_send ? wire_.from : wire_.to)[wait.rank].streams) return false;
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
    // The ranks parted ways earlier. Given the calls before this one, the peer can say how.
    for (const Header& call : recent_calls_.leading_to(ours)) {
      notify(peer,
             {.kind = Notice::Kind::kAnswer, .probe = {.last = {.rank = rank(), .call = call}}});
    }
    for (int step = 0; step < kMillisecondsToCompare && fatal_notice() == nullptr; ++step) {
      std::this_thread::sleep_for(std::chrono::milliseconds(1));
      read_notices();
    }
  }
  return {ErrorCode::kMismatch, difference};
}

void Channel::fail_operation(const Context& context, const Error& caught) {
  // A peer's notice explains more than the broken connection that follows from it.
  read_notices();
  const Notice* heard = fatal_notice();
  const bool is_news = heard == nullptr || heard->kind != Notice::Kind::kFailure;
  if (heard == nullptr && caught.code() == ErrorCode::kTransport) heard = failure_nearby();
  const Error cause = heard != nullptr ? error_in(*heard) : caught;
  std::string message = absl::StrFormat("%s: %s", context.operation, cause.what());
  Notice notice =
      heard != nullptr ? *heard : make_notice(Notice::Kind::kFailure, {cause.code(), message});
  notice.kind = Notice::Kind::kFailure;
  if (cause.code() == ErrorCode::kTimeout) message += transport_->advice();
  failure_.emplace(cause.code(), message);
  shut_down(notice, is_news);
  for (Channel* sibling : siblings_->watched) {
    if (!notice.ends_all_meshes || sibling->is_control_ || sibling->failure_) continue;
    sibling->failure_ = failure_;
    sibling->shut_down(notice, /*tell_others=*/true);
  }
  throw Error(*failure_);
}

void Channel::reject(const std::vector<int>& members, const Error& error) {
  for (const int peer : members) ++wire_.rejections[peer];
  last_rejection_ = error;
  if (failure_ || ++rejections_announced_ > kMostRejections) return;
  Notice notice = make_notice(Notice::Kind::kRejection, error);
  for (const int peer : members) {
    notice.streams = wire_.streams_with(peer);
    notice.rejections = wire_.rejections[peer];
    notify(peer, notice);
  }
}

void Channel::skip(const std::vector<int>& members, const char* operation) {
  for (const int peer : members) ++wire_.rejections[peer];
  if (!last_rejection_)
    last_rejection_.emplace(ErrorCode::kMismatch, operation + std::string(" threw"));
}

void Channel::tell_of_halt(int peer, const Error& reason) {
  if (!is_for_gpus_ || failure_) return;
  Notice notice = make_notice(Notice::Kind::kRejection, reason);
  notice.streams = wire_.streams_with(peer);
  notice.rejections = ((times_forgiven_ + 1) << 32) - 1;
  notify(peer, notice);
}

// The counts jump past any that a notice still on its way can have.
void Channel::forgive() {
  std::ranges::fill(wire_.rejections, ++times_forgiven_ << 32);
  last_rejection_.reset();
  rejections_announced_ = 0;
  read_notices();
}

void Channel::abort(const Error& error) {
  disown_if_inherited();
  if (failure_) return;
  failure_ = error;
  shut_down(make_notice(Notice::Kind::kFailure, error), /*tell_others=*/true);
}

void Channel::declare(const Error& error, bool ends_all_meshes) {
  faults_.push_back(make_notice(Notice::Kind::kFailure, error));
  faults_.back().ends_all_meshes = ends_all_meshes;
  notify_all(faults_.back());
}

const Notice* Channel::failure_nearby() {
  for (Channel* sibling : siblings_->watched) {
    sibling->read_notices();
    const Notice* heard = sibling->fatal_notice();
    if (heard != nullptr && heard->kind == Notice::Kind::kFailure) return heard;
  }
  return nullptr;
}

void Channel::close() {
  if (is_inherited()) disown();
  if (!pending_.empty()) abort({ErrorCode::kTransport, "it left the job amid an exchange"});
  if (!failure_) failure_.emplace(ErrorCode::kUnavailable, "its job has ended");
  if (siblings_->latest == this) siblings_->latest = nullptr;
  std::erase(siblings_->watched, this);
  if (host_ != nullptr) std::exchange(host_, nullptr)->door().close();
  wire_.host = nullptr;
  transport_.reset();
}

void Channel::shut_down(const Notice& reason, bool tell_others) {
  if (reason.code == ErrorCode::kTimeout) siblings_->set_missing_a_rank(true);
  if (siblings_->trace) siblings_->trace->mark("error", "failure", {{"message", failure_->what()}});
  if (tell_others) notify_all(reason);
  if (!transport_->abandon(reason)) {
    // Leaked on purpose: the transport may touch this memory at any later time.
    for (std::unique_ptr<Pending>& pending : pending_) {
      pending->exchange.keep_memory_alive();
      std::ignore = pending.release();
    }
  }
  // Last, so that a neighbour that finds it closed has been told why.
  if (host_ != nullptr) host_->door().close();
  pending_.clear();
}

void Channel::notify(int peer, const Notice& notice) {
  if (peer == rank() || is_inherited()) return;
  if (host_ != nullptr && host_->neighbour(peer) != nullptr)
    host_->neighbour(peer)->door->count_notice();
  try {
    transport_->notify(peer, notice);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
    // No memory is left for the notice. The peer finds out from the next header, or its deadline.
  }
}

void Channel::notify_all(const Notice& notice) {
  for (int peer = 0; peer < size(); ++peer) notify(peer, notice);
}

Notice Channel::make_notice(Notice::Kind kind, const Error& error) const {
  Notice notice = {.kind = kind, .code = error.code(), .origin = rank()};
  notice.set_text(error.what());
  return notice;
}

}  // namespace shardtensor::internal
