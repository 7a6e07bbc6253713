#include "shardtensor/collectives/channel.h"

#include <algorithm>
#include <atomic>
#include <string_view>
#include <tuple>
#include <utility>

#include "shardtensor/base/fail.h"

namespace shardtensor::internal {
namespace {

// Transports keep every notice that they send. Past this many, the next header still
// gives a lone rejection away.
constexpr int kMostRejections = 256;
constexpr size_t kMostNoticesKept = 64;

std::atomic<bool> any_timeout = false;

}  // namespace

Channel::Channel(std::unique_ptr<Transport> transport, int rank, int size,
                 std::shared_ptr<Siblings> siblings)
    : transport_(std::move(transport)),
      wire_(*transport_, rank, size),
      siblings_(std::move(siblings)) {}

Channel::~Channel() { close(); }

bool Channel::has_lost_a_rank() { return any_timeout; }

uint64_t Channel::start(const Context& context, const Header& header, const Batch& batch) {
  if (failure_) {
    fail(failure_->code(), "%s: cannot communicate after an earlier error: %s", context.operation,
         failure_->what());
  }
  take_turn();
  try {
    if (fatal_notice() != nullptr) throw Error(ErrorCode::kTransport, "");
    if (spare_.empty()) spare_.push_back(std::make_unique<Pending>(wire_));
    pending_.push_back(std::move(spare_.back()));
    spare_.pop_back();
    pending_.back()->context = context;
    pending_.back()->exchange.start(header, batch);
  } catch (const Error& error) {
    fail_operation(context, error);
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
    if (failure_) throw Error(*failure_);
    const Context context = pending_.front()->context;
    try {
      const Traffic moved = pending_.front()->exchange.finish(
          [&](Transport::Request request, int peer) { await(context, request, peer); });
      if (!context.is_metadata) {
        siblings_->traffic.bytes_sent += moved.bytes_sent;
        siblings_->traffic.bytes_received += moved.bytes_received;
      }
    } catch (const Error& error) {
      fail_operation(context, error);
    }
    spare_.push_back(std::move(pending_.front()));
    pending_.erase(pending_.begin());
    ++finished_;
  }
}

void Channel::await(const Context& context, Transport::Request request, int peer) {
  if (transport_->wait(request)) return;
  const auto began = std::chrono::steady_clock::now();
  do {
    if (fatal_notice() != nullptr) throw Error(ErrorCode::kTransport, "");
    if (std::chrono::steady_clock::now() - began >= context.timeout) {
      fail(ErrorCode::kTimeout,
           "rank %d timed out after %g s waiting for rank %d; make sure that every rank makes "
           "this call, or raise the timeout (SHARDTENSOR_TIMEOUT, in seconds)",
           rank(), context.timeout.count(), peer);
    }
  } while (!transport_->wait(request));
}

const Notice* Channel::fatal_notice() {
  while (const std::unique_ptr<Notice> notice = transport_->poll()) {
    notice->text.back() = '\0';
    if (notices_.size() == kMostNoticesKept) notices_.erase(notices_.begin());
    notices_.push_back(*notice);
    if (notice->kind == Notice::Kind::kFailure) break;
  }
  const auto found = std::ranges::find_if(notices_, [&](const Notice& notice) {
    // A rejection is fatal once this rank has gone past it without rejecting too.
    return notice.kind == Notice::Kind::kFailure ||
           (wire_.rejections[notice.origin] < notice.rejections &&
            wire_.streams_with(notice.origin) > notice.streams);
  });
  return found == notices_.end() ? nullptr : &*found;
}

void Channel::fail_operation(const Context& context, const Error& cause) {
  // A peer's notice explains more than the broken connection or odd header that follows from it.
  const Notice* heard = fatal_notice();
  const ErrorCode code = heard != nullptr ? heard->code : cause.code();
  const std::string reason =
      heard != nullptr ? absl::StrFormat("rank %d failed: %s", heard->origin, heard->text.data())
                       : cause.what();
  std::string message = absl::StrFormat("%s: %s", context.operation, reason);
  Notice notice = heard != nullptr ? *heard : make_notice(Notice::Kind::kFailure, {code, message});
  const bool is_news = heard == nullptr || heard->kind != Notice::Kind::kFailure;
  notice.kind = Notice::Kind::kFailure;
  if (code == ErrorCode::kTimeout) {
    any_timeout = true;
    message += transport_->advice();
  }
  failure_.emplace(code, message);
  shut_down(notice, is_news);
  throw Error(code, message);
}

void Channel::reject(const std::vector<int>& members, const Error* announced) {
  for (const int peer : members) ++wire_.rejections[peer];
  if (failure_ || announced == nullptr || ++rejections_announced_ > kMostRejections) return;
  Notice notice = make_notice(Notice::Kind::kRejection, *announced);
  for (const int peer : members) {
    notice.streams = wire_.streams_with(peer);
    notice.rejections = wire_.rejections[peer];
    if (peer != rank()) transport_->notify(peer, notice);
  }
}

void Channel::abort(const Error& error) {
  if (failure_) return;
  failure_ = error;
  shut_down(make_notice(Notice::Kind::kFailure, error), /*tell_others=*/true);
}

void Channel::close() {
  if (!pending_.empty()) abort({ErrorCode::kTransport, "it left the job amid an exchange"});
  if (!failure_) failure_.emplace(ErrorCode::kUnavailable, "its job has ended");
  if (siblings_->latest == this) siblings_->latest = nullptr;
  transport_.reset();
}

void Channel::shut_down(const Notice& reason, bool tell_others) {
  for (int peer = 0; tell_others && peer < size(); ++peer) {
    if (peer != rank()) transport_->notify(peer, reason);
  }
  if (!transport_->abandon(reason)) {
    // Leaked on purpose: the transport may touch this memory at any later time.
    for (std::unique_ptr<Pending>& pending : pending_) {
      pending->exchange.keep_memory_alive();
      std::ignore = pending.release();
    }
  }
  pending_.clear();
}

Notice Channel::make_notice(Notice::Kind kind, const Error& error) const {
  Notice notice = {.kind = kind, .code = error.code(), .origin = rank()};
  std::string_view(error.what()).copy(notice.text.data(), notice.text.size() - 1);
  return notice;
}

}  // namespace shardtensor::internal
