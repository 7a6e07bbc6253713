#include "shardtensor/collectives/transports/gloo/gloo_transport.h"

#include "shardtensor/build_options.h"

#if SHARDTENSOR_WITH_GLOO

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

// A slot holds one control message per peer until it is read. Each urgency has its own slot, so
// that less urgent messages do not block the rest.
enum Slot : uint8_t { kFailureSlot, kRejectionSlot, kProbeSlot, kAckSlot };

Slot slot_of(const ControlMessage& message) {
  if (message.kind == ControlMessage::Kind::kFailure) return kFailureSlot;
  return message.kind == ControlMessage::Kind::kRejection ? kRejectionSlot : kProbeSlot;
}

constexpr size_t kSendsPerSweep = 16;
constexpr int kSleepsForNextProbe = 20;

// A Gloo timeout closes every connection before we could say why. So `Channel` enforces the
// deadlines, and a timer interrupts each wait to let it do so.
constexpr std::chrono::hours kNever{24 * 365};
constexpr milliseconds kTimeoutAtClose{10000};
constexpr milliseconds kTimeoutAtFailure{500};

// Runs `fn` and ignores its errors. It is for steps towards a peer that may be gone already.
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
      : context_(std::move(context)), timer_(kTick, [this] { interrupt_wait(); }) {
    for (int peer = 0; peer < context_->size; ++peer) {
      if (peer == context_->rank) continue;
      for (const Slot slot : {kFailureSlot, kRejectionSlot, kProbeSlot}) {
        ControlBuffer& inbox = inboxes_.emplace_back(ControlBuffer{peer, slot});
        inbox.buffer = context_->createUnboundBuffer(&inbox.message, sizeof inbox.message);
        listen(inbox);
      }
      // This send completes when the peer calls `disconnect`.
      acks_.push_back(context_->createUnboundBuffer(&ack_byte_, 1));
      attempt([&] { acks_.back()->send(peer, kAckSlot); });
    }
  }

  ~GlooTransport() override { disconnect(kTimeoutAtClose); }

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
    } else if (has_lost(pending.peer) && ++pending.ticks_since_lost > 2) {
      // This takes a few ticks, since the timer can also interrupt the wait for a request that is
      // complete.
      fail_connection(context_->rank, pending.peer);
    }
    return is_done;
  }

  // Gloo reports a broken connection to the requests that are waiting, but not to one that is under
  // way. An inbox's receive is always waiting, and a wait that is aborted in advance checks it
  // without blocking.
  bool has_lost(int peer) override {
    const ControlBuffer& inbox = *std::ranges::find(inboxes_, peer, &ControlBuffer::peer);
    try {
      inbox.buffer->abortWaitRecv();
      inbox.buffer->waitRecv(milliseconds(kNever));
      return false;
    } catch (const std::exception&) {
      return true;
    }
  }

  void notify(int peer, const ControlMessage& message) override {
    has_told_failure_ |= message.kind == ControlMessage::Kind::kFailure;
    const SigpipeBlock block;
    if (slot_of(message) == kProbeSlot && outbox_.size() >= next_sweep_) sweep_outbox();
    ControlBuffer& sent = outbox_.emplace_back(ControlBuffer{peer, slot_of(message), message});
    attempt([&] {
      sent.buffer = context_->createUnboundBuffer(&sent.message, sizeof sent.message);
      sent.buffer->send(peer, sent.slot);
    });
  }

  // After a probe, this waits briefly for the peer's next one, which takes a round trip to arrive.
  // If that were left for the next call, a rank that is always late would fall ever further behind
  // in reading probes.
  std::unique_ptr<ControlMessage> poll() override {
    std::unique_ptr<ControlMessage> message = take_control_message();
    for (int step = 0; message == nullptr && was_probed_ && step < kSleepsForNextProbe; ++step) {
      std::this_thread::sleep_for(std::chrono::microseconds(100));
      message = take_control_message();
    }
    was_probed_ = message != nullptr && slot_of(*message) == kProbeSlot;
    return message;
  }

  bool abandon(const ControlMessage& failure) override {
    // A peer may see this rank disconnect before the report of the first rank to fail reaches it,
    // so this passes the report on.
    if (!has_told_failure_) {
      for (int peer = 0; peer < context_->size; ++peer) {
        if (peer != context_->rank) notify(peer, failure);
      }
    }
    disconnect(kTimeoutAtFailure);
    return true;
  }

 private:
  struct Pending {
    std::unique_ptr<UnboundBuffer> buffer;
    int peer = 0;
    bool is_send = false;
    int ticks_since_lost = 0;
  };

  struct ControlBuffer {
    int peer;
    Slot slot;
    ControlMessage message = {};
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

  // Gloo cannot test a receive, but a control message's first byte shows that it is arriving.
  std::unique_ptr<ControlMessage> take_control_message() {
    for (ControlBuffer& inbox : inboxes_) {
      if (std::atomic_ref(inbox.message.kind).load() == ControlMessage::Kind::kNone) continue;
      std::unique_ptr<ControlMessage> message;
      attempt([&] {
        inbox.buffer->waitRecv(kTimeoutAtClose);
        message = std::make_unique<ControlMessage>(inbox.message);
      });
      listen(inbox);
      if (message) return message;
    }
    return nullptr;
  }

  static void listen(ControlBuffer& inbox) {
    const SigpipeBlock block;
    inbox.message.kind = ControlMessage::Kind::kNone;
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

  // Drops the control messages that have been delivered. Finding that one has not been takes a
  // tick, which only a rank that is idle anyway can spare. That message goes to the back of the
  // list.
  void sweep_outbox() {
    bool is_gone = true;
    while (is_gone && !outbox_.empty()) {
      ControlBuffer& oldest = outbox_.front();
      attempt([&] { is_gone = !oldest.buffer || wait_a_tick(*oldest.buffer, /*is_send=*/true); });
      is_gone ? outbox_.pop_front() : outbox_.splice(outbox_.end(), outbox_, outbox_.begin());
    }
    next_sweep_ = outbox_.size() + kSendsPerSweep;
  }

  // Closing resets the connections, which loses whatever is still on its way. So this first asks
  // each peer for an acknowledgment. The peer's Gloo thread sends it once it has read all that came
  // before the request, whatever the peer's program is doing.
  void disconnect(milliseconds timeout) {
    if (std::exchange(is_closed_, true)) return;
    const SigpipeBlock block;
    std::vector<std::byte> bytes(context_->size);
    std::vector<std::unique_ptr<UnboundBuffer>> requests;
    for (int peer = 0; peer < context_->size; ++peer) {
      if (peer == context_->rank) continue;
      attempt([&] {
        std::unique_ptr<UnboundBuffer> request = context_->createUnboundBuffer(&bytes[peer], 1);
        request->recv(peer, kAckSlot);
        requests.push_back(std::move(request));
      });
    }
    for (const auto& request : requests) attempt([&] { request->waitRecv(timeout); });
    attempt([&] { context_->closeConnections(); });
    requests_.take_all();
  }

  std::shared_ptr<gloo::Context> context_;
  RequestTable<Pending> requests_;
  std::deque<ControlBuffer> inboxes_;
  std::list<ControlBuffer> outbox_;
  size_t next_sweep_ = kSendsPerSweep;
  std::byte ack_byte_ = {};
  std::vector<std::unique_ptr<UnboundBuffer>> acks_;
  bool was_probed_ = false;
  bool has_told_failure_ = false;
  bool is_closed_ = false;
  std::mutex mutex_;
  UnboundBuffer* awaited_ = nullptr;
  bool is_awaiting_send_ = false;
  PeriodicTimer timer_;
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

#else

#include "shardtensor/base/optional_parts.h"

namespace shardtensor::internal {

// NOLINTNEXTLINE(performance-unnecessary-value-param): the other definition keeps the context.
std::unique_ptr<Transport> make_gloo_transport(std::shared_ptr<gloo::Context> /*context*/) {
  fail_missing_part("DeviceMesh", OptionalPart::kGloo);
}

}  // namespace shardtensor::internal

#endif
