#include "shardtensor/collectives/transports/threads/thread_transport.h"

#include <algorithm>
#include <condition_variable>
#include <deque>
#include <map>
#include <mutex>
#include <utility>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/collectives/transports/request_table.h"

namespace shardtensor::internal {
namespace {

struct QueuedMessage {
  int sender;
  uint64_t tag;
  uint64_t serial;  // A sender numbers its messages from 1.
  std::vector<std::byte> bytes;
};

struct Mailbox {
  std::condition_variable changed;
  std::deque<QueuedMessage> messages;
  std::deque<ControlMessage> control_messages;
  bool is_closed = false;
};

struct SharedMailboxes {
  explicit SharedMailboxes(int64_t size) : mailboxes(size) {}

  std::mutex mutex;
  std::vector<Mailbox> mailboxes;
};

// The mailboxes of the transports that some ranks of a job have opened, and others have yet to.
class Openings {
 public:
  explicit Openings(int size) : counts_(size) {}

  std::shared_ptr<SharedMailboxes> next_for(int rank) {
    const std::lock_guard lock(mutex_);
    std::shared_ptr<SharedMailboxes>& entry = begun_[counts_[rank]];
    if (entry == nullptr) entry = std::make_shared<SharedMailboxes>(std::ssize(counts_));
    std::shared_ptr<SharedMailboxes> shared = entry;
    ++counts_[rank];
    begun_.erase(begun_.begin(), begun_.lower_bound(std::ranges::min(counts_)));
    return shared;
  }

 private:
  std::mutex mutex_;
  std::vector<int64_t> counts_;  // How many transports each rank has opened.
  std::map<int64_t, std::shared_ptr<SharedMailboxes>> begun_;
};

class ThreadTransport final : public Transport {
 public:
  ThreadTransport(std::shared_ptr<SharedMailboxes> shared, int rank)
      : shared_(std::move(shared)), rank_(rank) {}

  ~ThreadTransport() override {
    const std::lock_guard lock(shared_->mutex);
    own().is_closed = true;
    for (Mailbox& mailbox : shared_->mailboxes) mailbox.changed.notify_one();
  }

  Traits traits() const override {
    return {.chunk_bytes = 256 << 10, .window = 1, .has_wide_tags = false};
  }

  Request send(int peer, uint64_t tag, const std::byte* data, int64_t bytes) override {
    QueuedMessage message = {rank_, tag, ++sent_, {data, data + bytes}};
    const std::lock_guard lock(shared_->mutex);
    shared_->mailboxes[peer].messages.push_back(std::move(message));
    shared_->mailboxes[peer].changed.notify_one();
    return bytes <= kLongestEagerSend ? kSent : requests_.add({.peer = peer, .serial = sent_});
  }

  Request receive(int peer, uint64_t tag, std::byte* data, int64_t /*bytes*/) override {
    return requests_.add({.peer = peer, .tag = tag, .data = data});
  }

  bool wait(Request request) override {
    if (request == kSent) return true;
    const Pending pending = requests_[request];
    if (!(pending.serial != 0 ? wait_until_taken(pending) : take(pending))) return false;
    requests_.remove(request);
    return true;
  }

  bool has_lost(int peer) override {
    const std::lock_guard lock(shared_->mutex);
    return shared_->mailboxes[peer].is_closed;
  }

  void notify(int peer, const ControlMessage& message) override {
    const std::lock_guard lock(shared_->mutex);
    shared_->mailboxes[peer].control_messages.push_back(message);
  }

  std::unique_ptr<ControlMessage> poll() override {
    const std::lock_guard lock(shared_->mutex);
    if (own().control_messages.empty()) return nullptr;
    auto message = std::make_unique<ControlMessage>(own().control_messages.front());
    own().control_messages.pop_front();
    return message;
  }

  bool abandon(const ControlMessage& /*failure*/) override { return true; }

 private:
  static constexpr Request kSent = -1;
  // A longer send is complete only once it is received, which keeps the queues short.
  static constexpr int64_t kLongestEagerSend = 64 << 10;

  struct Pending {
    int peer = 0;
    uint64_t serial = 0;  // This is 0 for a receive, which has the next two instead.
    uint64_t tag = 0;
    std::byte* data = nullptr;
  };

  Mailbox& own() { return shared_->mailboxes[rank_]; }

  // Waits a tick for `is_ready`, and throws if `peer` has left before that holds.
  template <typename Fn>
  bool await(std::unique_lock<std::mutex>& lock, int peer, Fn is_ready) {
    const auto is_over = [&] { return is_ready() || shared_->mailboxes[peer].is_closed; };
    if (!own().changed.wait_for(lock, kTick, is_over)) return false;
    if (is_ready()) return true;
    fail(ErrorCode::kTransport, "rank %d has left the job; make this call on every rank", peer);
  }

  bool wait_until_taken(const Pending& send) {
    std::unique_lock lock(shared_->mutex);
    return await(lock, send.peer, [&] {
      return std::ranges::none_of(shared_->mailboxes[send.peer].messages,
                                  [&](const QueuedMessage& message) {
                                    return message.sender == rank_ && message.serial == send.serial;
                                  });
    });
  }

  // Messages are matched here. That keeps their order, since receives are awaited in the order
  // posted.
  bool take(const Pending& wanted) {
    std::deque<QueuedMessage>& messages = own().messages;
    std::unique_lock lock(shared_->mutex);
    auto found = messages.end();
    const bool has_come = await(lock, wanted.peer, [&] {
      found = std::ranges::find_if(messages, [&](const QueuedMessage& message) {
        return message.sender == wanted.peer && message.tag == wanted.tag;
      });
      return found != messages.end();
    });
    if (!has_come) return false;
    std::ranges::copy(found->bytes, wanted.data);
    if (std::ssize(found->bytes) > kLongestEagerSend)
      shared_->mailboxes[wanted.peer].changed.notify_one();
    messages.erase(found);
    return true;
  }

  std::shared_ptr<SharedMailboxes> shared_;
  int rank_;
  uint64_t sent_ = 0;
  RequestTable<Pending> requests_;
};

}  // namespace

std::vector<Bootstrap> make_thread_job(int size) {
  const auto shared = std::make_shared<SharedMailboxes>(size);
  const auto openings = std::make_shared<Openings>(size);
  std::vector<Bootstrap> bootstraps;
  bootstraps.reserve(size);
  for (int rank = 0; rank < size; ++rank) {
    const auto open = [=] {
      return std::make_unique<ThreadTransport>(openings->next_for(rank), rank);
    };
    bootstraps.push_back({.rank = rank,
                          .size = size,
                          .control = std::make_unique<ThreadTransport>(shared, rank),
                          .open_mpi = {},
                          .open_threads = open});
  }
  return bootstraps;
}

}  // namespace shardtensor::internal
