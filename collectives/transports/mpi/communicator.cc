#include "shardtensor/collectives/transports/mpi/communicator.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <list>
#include <mutex>
#include <thread>
#include <utility>
#include <vector>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/collectives/transports/mpi/runtime.h"

namespace shardtensor::internal {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kNoticeTag = 0;
constexpr Seconds kSpinAlone{0.01};
constexpr Seconds kPatienceForNotice{0.001};

bool is_complete(MPI_Request& request) {
  int is_done = 0;
  MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
  return is_done != 0;
}

// False if `is_done` still is after `patience`.
template <typename Fn>
bool wait_until(Fn is_done, Seconds patience) {
  const Clock::time_point began = Clock::now();
  while (!is_done()) {
    const Seconds waited = Clock::now() - began;
    if (waited > patience) return false;
    waited < kSpinAlone ? std::this_thread::yield()
                        : std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  return true;
}

}  // namespace

/// What has to last until the communicator is freed.
struct Communicator::Ledger {
  struct PendingSend {
    ControlMessage control_message;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  std::unique_ptr<ControlMessage> poll() {
    int has_come = 0;
    MPI_Message message = MPI_MESSAGE_NULL;
    MPI_Improbe(MPI_ANY_SOURCE, kNoticeTag, comm, &has_come, &message, MPI_STATUS_IGNORE);
    if (has_come == 0) return nullptr;
    ++received;
    auto control_message = std::make_unique<ControlMessage>();
    MPI_Mrecv(control_message.get(), sizeof(ControlMessage), MPI_BYTE, &message, MPI_STATUS_IGNORE);
    return control_message;
  }

  bool sweep_outbox() {
    outbox.remove_if([](PendingSend& letter) { return is_complete(letter.request); });
    return outbox.empty();
  }

  void retire() {
    if (!std::exchange(is_open, false)) return;
    is_retired = true;
    before_end = nullptr;
    MPI_Ireduce_scatter_block(sent.data(), &expected, 1, MPI_INT64_T, MPI_SUM, comm, &counting);
  }

  // True once there is nothing left to do.
  bool settle() {
    if (!is_retired) return false;
    while (poll() != nullptr) {
    }
    if (!is_complete(counting) || !sweep_outbox()) return false;
    if (may_be_freed && received == expected) MPI_Comm_free(&comm);
    return !may_be_freed || comm == MPI_COMM_NULL;
  }

  MPI_Comm comm = MPI_COMM_NULL;
  Seconds timeout = {};
  std::vector<int64_t> sent;  // By peer.
  int64_t received = 0;
  int64_t expected = 0;
  MPI_Request counting = MPI_REQUEST_NULL;
  std::list<PendingSend> outbox;
  std::function<void()> before_end;
  bool may_be_freed = true;
  bool is_open = false;  // Never, if the ranks did not all come to make it.
  bool is_retired = false;
};

namespace {

// MPI_Finalized takes a lock, which shows in a small exchange.
std::atomic<bool> has_finalize_begun = false;
std::atomic<bool> has_stalled = false;

class Ledgers {
 public:
  // Never destroyed: static objects may hold communicators, and MPI may hold the ledgers' memory.
  static Ledgers& all() {
    static Ledgers& ledgers = *new Ledgers;
    return ledgers;
  }

  std::shared_ptr<Communicator::Ledger> open() {
    const std::lock_guard lock(mutex_);
    return ledgers_.emplace_back(std::make_shared<Communicator::Ledger>());
  }

  void retire(Communicator::Ledger& ledger) {
    const std::lock_guard lock(mutex_);
    ledger.retire();
  }

  void settle() {
    const std::lock_guard lock(mutex_);
    std::erase_if(ledgers_, [](const auto& ledger) { return ledger->settle(); });
  }

  void announce_end() {
    const std::lock_guard lock(mutex_);
    for (const auto& ledger : ledgers_) {
      if (ledger->before_end) ledger->before_end();
    }
  }

 private:
  // MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF.
  Ledgers() {
    const auto on_delete = [](MPI_Comm /*self*/, int /*key*/, void* /*value*/, void* /*extra*/) {
      all().finish();
      return MPI_SUCCESS;
    };
    int key = MPI_KEYVAL_INVALID;
    MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &key, nullptr);
    MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr);
    MPI_Comm_free_keyval(&key);
  }

  void finish() {
    announce_end();
    has_finalize_begun = true;
    for (const auto& ledger : ledgers_) retire(*ledger);
    // MPI_Finalize waits for the other ranks anyway, and Open MPI's mpirun can hang if one of them
    // aborts while this one is further into it.
    for (const auto& ledger : ledgers_) {
      wait_until([&] { return is_complete(ledger->counting); }, ledger->timeout);
    }
    settle();
  }

  std::mutex mutex_;
  std::vector<std::shared_ptr<Communicator::Ledger>> ledgers_;
};

}  // namespace

void check_mpi(int code, const char* call) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text = {};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  fail(ErrorCode::kTransport, "%s failed: %s", call, text.data());
}

bool has_mpi_ended() { return has_finalize_begun; }

bool has_mpi_stalled() { return has_stalled; }

void announce_end_of_mpi() { Ledgers::all().announce_end(); }

Communicator::Communicator(MPI_Comm parent, const char* operation, Seconds timeout)
    : ledger_(Ledgers::all().open()) {
  int size = 0;
  MPI_Comm_size(parent, &size);
  ledger_->sent.resize(size);
  ledger_->timeout = timeout;
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Comm_idup(parent, &ledger_->comm, &request), "MPI_Comm_idup");
  if (!wait_until([&] { return is_complete(request); }, timeout)) {
    has_stalled = true;
    fail(ErrorCode::kTimeout,
         "%s: not all %d ranks came within %g s; make sure that every rank makes this call, or "
         "raise the timeout (SHARDTENSOR_TIMEOUT, in seconds)%s",
         operation, size, timeout.count(), std::string(timeout_advice()));
  }
  ledger_->is_open = true;
  check_mpi(MPI_Comm_set_errhandler(ledger_->comm, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  Ledgers::all().settle();
}

Communicator::~Communicator() {
  if (has_finalize_begun) return;
  Ledgers::all().retire(*ledger_);
  Ledgers::all().settle();
}

MPI_Comm Communicator::handle() const { return ledger_->comm; }

void Communicator::count_sent(int peer) { ++ledger_->sent[peer]; }

void Communicator::count_received() { ++ledger_->received; }

void Communicator::never_free() { ledger_->may_be_freed = false; }

void Communicator::notify(int peer, const ControlMessage& control_message) {
  if (has_finalize_begun) return;
  ledger_->sweep_outbox();
  Ledger::PendingSend& letter = ledger_->outbox.emplace_back(Ledger::PendingSend{control_message});
  if (MPI_Isend(&letter.control_message, sizeof control_message, MPI_BYTE, peer, kNoticeTag,
                ledger_->comm, &letter.request) == MPI_SUCCESS) {
    count_sent(peer);
  }
  // This may be the rank's last call for a while. So short a message leaves unless the peer is
  // stuck.
  wait_until([&] { return is_complete(letter.request); }, kPatienceForNotice);
}

std::unique_ptr<ControlMessage> Communicator::poll() {
  return has_finalize_begun ? nullptr : ledger_->poll();
}

void Communicator::before_mpi_ends(std::function<void()> fn) {
  ledger_->before_end = std::move(fn);
}

}  // namespace shardtensor::internal
