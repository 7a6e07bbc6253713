#include "shardtensor/collectives/transports/gloo/gloo_transport.h"

// Newer Gloo headers use these types without including them.
#include <cstdint>
//
#include <absl/cleanup/cleanup.h>
#include <gloo/context.h>
#include <gloo/transport/unbound_buffer.h>

#include <algorithm>
#include <atomic>
#include <deque>
#include <list>
#include <mutex>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include "shardtensor/base/memory/memory_limits.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/periodic_timer.h"
#include "shardtensor/collectives/transports/gloo/sigpipe.h"
#include "shardtensor/collectives/transports/request_table.h"

namespace shardtensor::internal {
namespace {

using gloo::transport::UnboundBuffer;
using std::chrono::milliseconds;

// A slot holds one notice per peer until it is read, and the less urgent must not block the rest.
enum Slot : uint8_t { kFailureSlot, kRejectionSlot, kProbeSlot, kReceiptSlot };

Slot slot_of(const ControlMessage& control_message) {
  if (control_message.kind == ControlMessage::Kind::kFailure) return kFailureSlot;
  return control_message.kind == ControlMessage::Kind::kRejection ? kRejectionSlot : kProbeSlot;
}

constexpr size_t kLettersPerSweep = 16;
constexpr int kNapsForNextProbe = 20;

// A Gloo timeout closes every connection before we could say why. So deadlines are kept above, and
// a ticker interrupts each wait for them.
constexpr std::chrono::hours kNever{24 * 365};
constexpr milliseconds kPatienceAtClose{10000};
constexpr milliseconds kPatienceAtFailure{500};

// For steps towards a peer that may be gone, which is then no news.
template <typename Fn>
void attempt(Fn fn) noexcept {
  try {
    fn();
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch)
  }
}

class GlooTransport final : public Transport {
 public:
  explicit GlooTransport(std::shared_ptr<gloo::Context> context)
      : context_(std::move(context)), ticker_(kTick, [this] { interrupt_wait(); }) {
    for (int peer = 0; peer < context_->size; ++peer) {
      if (peer == context_->rank) continue;
      for (const Slot slot : {kFailureSlot, kRejectionSlot, kProbeSlot}) {
        PendingSend& inbox = inboxes_.emplace_back(PendingSend{peer, slot});
        inbox.buffer =
            context_->createUnboundBuffer(&inbox.control_message, sizeof inbox.control_message);
        listen(inbox);
      }
      // Waits for the peer's `hang_up`.
      receipts_.push_back(context_->createUnboundBuffer(&receipt_byte_, 1));
      attempt([&] { receipts_.back()->send(peer, kReceiptSlot); });
    }
  }

  ~GlooTransport() override { hang_up(kPatienceAtClose); }

  Traits traits() const override { return kGlooTraits; }

  Request send(int peer, uint64_t tag, const std::byte* data, int64_t bytes) override {
    return post({context_->createUnboundBuffer(const_cast<std::byte*>(data), bytes), peer, true},
                tag);
  }

  Request receive(int peer, uint64_t tag, std::byte* data, int64_t bytes) override {
    return post({context_->createUnboundBuffer(data, bytes), peer, false}, tag);
  }

  bool wait(Request request) override {
    Pending& pending = requests_[request];
    bool is_done = false;
    try {
      is_done = wait_a_tick(*pending.buffer, pending.is_send);
    } catch (const std::exception&) {
      fail_connection(context_->rank, pending.peer);
    }
    if (is_done) {
      requests_.remove(request);
    } else if (has_lost(pending.peer) && ++pending.ticks_since_hang_up > 2) {
      // Not at once: a tick can also interrupt the wait for a request that is complete.
      fail_connection(context_->rank, pending.peer);
    }
    return is_done;
  }

  // Gloo tells waiting requests of a broken connection, but not one that is under way. An inbox is
  // always waiting, and a wait that is aborted in advance only looks at it.
  bool has_lost(int peer) override {
    const PendingSend& inbox = *std::ranges::find(inboxes_, peer, &PendingSend::peer);
    try {
      inbox.buffer->abortWaitRecv();
      inbox.buffer->waitRecv(milliseconds(kNever));
      return false;
    } catch (const std::exception&) {
      return true;
    }
  }

  void notify(int peer, const ControlMessage& control_message) override {
    has_told_failure_ |= control_message.kind == ControlMessage::Kind::kFailure;
    const SigpipeBlock block;
    if (slot_of(control_message) == kProbeSlot && outbox_.size() >= next_sweep_) sweep_outbox();
    PendingSend& sent =
        outbox_.emplace_back(PendingSend{peer, slot_of(control_message), control_message});
    attempt([&] {
      sent.buffer =
          context_->createUnboundBuffer(&sent.control_message, sizeof sent.control_message);
      sent.buffer->send(peer, sent.slot);
    });
  }

  // A peer's next probe takes a round trip to come. Leaving it for the next call would let a rank
  // that is always late fall ever further behind with them.
  std::unique_ptr<ControlMessage> poll() override {
    std::unique_ptr<ControlMessage> control_message = take_control_message();
    for (int nap = 0; control_message == nullptr && was_probed_ && nap < kNapsForNextProbe; ++nap) {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
      control_message = take_control_message();
    }
    was_probed_ = control_message != nullptr && slot_of(*control_message) == kProbeSlot;
    return control_message;
  }

  bool abandon(const ControlMessage& failure) override {
    // A peer may see us hang up before the first rank's notice reaches it.
    if (!has_told_failure_) {
      for (int peer = 0; peer < context_->size; ++peer) {
        if (peer != context_->rank) notify(peer, failure);
      }
    }
    hang_up(kPatienceAtFailure);
    return true;
  }

 private:
  struct Pending {
    std::unique_ptr<UnboundBuffer> buffer;
    int peer = 0;
    bool is_send = false;
    int ticks_since_hang_up = 0;
  };

  struct PendingSend {
    int peer;
    Slot slot;
    ControlMessage control_message = {};
    std::unique_ptr<UnboundBuffer> buffer = {};
  };

  Request post(Pending entry, uint64_t tag) {
    const SigpipeBlock block;
    const Request request = requests_.add(std::move(entry));
    const Pending& pending = requests_[request];
    try {
      pending.is_send ? pending.buffer->send(pending.peer, tag)
                      : pending.buffer->recv(pending.peer, tag);
    } catch (const std::exception&) {
      fail_connection(context_->rank, pending.peer);
    }
    return request;
  }

  // Gloo cannot test a receive, but a notice's first byte shows that it is arriving.
  std::unique_ptr<ControlMessage> take_control_message() {
    for (PendingSend& inbox : inboxes_) {
      if (std::atomic_ref(inbox.control_message.kind).load() == ControlMessage::Kind::kNone)
        continue;
      std::unique_ptr<ControlMessage> control_message;
      attempt([&] {
        inbox.buffer->waitRecv(kPatienceAtClose);
        control_message = std::make_unique<ControlMessage>(inbox.control_message);
      });
      listen(inbox);
      if (control_message) return control_message;
    }
    return nullptr;
  }

  static void listen(PendingSend& inbox) {
    const SigpipeBlock block;
    inbox.control_message.kind = ControlMessage::Kind::kNone;
    attempt([&] { inbox.buffer->recv(inbox.peer, inbox.slot); });
  }

  bool wait_a_tick(UnboundBuffer& buffer, bool is_send) {
    const auto set_awaited = [&](UnboundBuffer* awaited) {
      const std::lock_guard lock(mutex_);
      awaited_ = awaited;
      is_awaiting_send_ = is_send;
    };
    set_awaited(&buffer);
    const absl::Cleanup forget = [&] { set_awaited(nullptr); };
    return is_send ? buffer.waitSend(milliseconds(kNever)) : buffer.waitRecv(milliseconds(kNever));
  }

  void interrupt_wait() {
    const std::lock_guard lock(mutex_);
    if (awaited_ == nullptr) return;
    is_awaiting_send_ ? awaited_->abortWaitSend() : awaited_->abortWaitRecv();
  }

  // Drops delivered notices. Finding that one is not takes a tick, which only a rank that is idle
  // anyway can spare; that one goes to the back.
  void sweep_outbox() {
    bool is_gone = true;
    while (is_gone && !outbox_.empty()) {
      PendingSend& oldest = outbox_.front();
      attempt([&] { is_gone = !oldest.buffer || wait_a_tick(*oldest.buffer, /*is_send=*/true); });
      is_gone ? outbox_.pop_front() : outbox_.splice(outbox_.end(), outbox_, outbox_.begin());
    }
    next_sweep_ = outbox_.size() + kLettersPerSweep;
  }

  // Closing resets the connections, which loses whatever is still on its way. So first ask each
  // peer for its receipt: its Gloo thread sends that once it has read all that came before the
  // request, whatever its program is doing.
  void hang_up(milliseconds patience) {
    if (std::exchange(is_closed_, true)) return;
    const SigpipeBlock block;
    std::vector<std::byte> bytes(context_->size);
    std::vector<std::unique_ptr<UnboundBuffer>> requests;
    for (int peer = 0; peer < context_->size; ++peer) {
      if (peer == context_->rank) continue;
      attempt([&] {
        std::unique_ptr<UnboundBuffer> request = context_->createUnboundBuffer(&bytes[peer], 1);
        request->recv(peer, kReceiptSlot);
        requests.push_back(std::move(request));
      });
    }
    for (const auto& request : requests) attempt([&] { request->waitRecv(patience); });
    attempt([&] { context_->closeConnections(); });
    requests_.take_all();
  }

  std::shared_ptr<gloo::Context> context_;
  RequestTable<Pending> requests_;
  std::deque<PendingSend> inboxes_;
  std::list<PendingSend> outbox_;
  size_t next_sweep_ = kLettersPerSweep;
  std::byte receipt_byte_ = {};
  std::vector<std::unique_ptr<UnboundBuffer>> receipts_;
  bool was_probed_ = false;
  bool has_told_failure_ = false;
  bool is_closed_ = false;
  std::mutex mutex_;
  UnboundBuffer* awaited_ = nullptr;
  bool is_awaiting_send_ = false;
  PeriodicTimer ticker_;
};

}  // namespace

std::unique_ptr<Transport> make_gloo_transport(std::shared_ptr<gloo::Context> context) {
  const SigpipeBlock block;
  try {
    return std::make_unique<GlooTransport>(std::move(context));
  } catch (const std::system_error& error) {
    fail(address_limit() != kNoLimit ? ErrorCode::kOutOfMemory : ErrorCode::kUnavailable,
         "cannot start a thread for Gloo (%s); raise the limit on addresses or on threads (ulimit)",
         error.what());
  }
}

}  // namespace shardtensor::internal
