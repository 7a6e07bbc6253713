#include "shardtensor/collectives/transports/mpi/communicator.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <chrono>
#include <cstdint>
#include <list>
#include <map>
#include <mutex>
#include <new>
#include <thread>
#include <utility>
#include <vector>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/collectives/transports/mpi/runtime.h"

namespace shardtensor::internal {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kControlTag = 0;
constexpr int kSubgroupTag = 1;
constexpr Seconds kYieldTime{0.01};
constexpr Seconds kControlSendTimeout{0.001};

bool is_complete(MPI_Request& request) {
  int is_done = 0;
  MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
  return is_done != 0;
}

// Polls `is_done`, and returns false if it is still false after `timeout`.
template <typename Fn>
bool wait_until(Fn is_done, Seconds timeout) {
  const Clock::time_point began = Clock::now();
  while (!is_done()) {
    const Seconds waited = Clock::now() - began;
    if (waited > timeout) return false;
    waited < kYieldTime ? std::this_thread::yield()
                        : std::this_thread::sleep_for(std::chrono::microseconds(100));
  }
  return true;
}

}  // namespace

/// The state that has to last until the MPI communicator is freed.
struct Communicator::State {
  struct PendingSend {
    ControlMessage message;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  struct Discarded {
    std::vector<std::byte> bytes;
    MPI_Request request = MPI_REQUEST_NULL;
  };

  std::unique_ptr<ControlMessage> poll() {
    int has_come = 0;
    MPI_Message matched = MPI_MESSAGE_NULL;
    MPI_Improbe(MPI_ANY_SOURCE, kControlTag, comm, &has_come, &matched, MPI_STATUS_IGNORE);
    if (has_come == 0) return nullptr;
    ++received;
    auto message = std::make_unique<ControlMessage>();
    MPI_Mrecv(message.get(), sizeof(ControlMessage), MPI_BYTE, &matched, MPI_STATUS_IGNORE);
    return message;
  }

  bool sweep_outbox() {
    outbox.remove_if([](PendingSend& send) { return is_complete(send.request); });
    return outbox.empty();
  }

  // Returns whether a request that was given up on is complete.
  bool settle(MPI_Request& request) {
    int is_done = 0;
    MPI_Status status = {};
    MPI_Test(&request, &is_done, &status);
    int was_cancelled = 0;
    if (is_done != 0) MPI_Test_cancelled(&status, &was_cancelled);
    if (was_cancelled != 0) --received;
    return is_done != 0;
  }

  // Receives the messages that have arrived and that nothing waits for, whatever their tags.
  void discard_arrivals() {
    while (true) {
      int has_come = 0;
      MPI_Status status = {};
      MPI_Iprobe(MPI_ANY_SOURCE, MPI_ANY_TAG, comm, &has_come, &status);
      if (has_come == 0) return;
      int bytes = 0;
      MPI_Get_count(&status, MPI_BYTE, &bytes);
      try {
        Discarded message = {std::vector<std::byte>(bytes)};
        Discarded& kept = discarded.emplace_back(std::move(message));
        MPI_Irecv(kept.bytes.data(), bytes, MPI_BYTE, status.MPI_SOURCE, status.MPI_TAG, comm,
                  &kept.request);
      } catch (const std::bad_alloc&) {
        return;  // A later call tries again.
      }
      ++received;
    }
  }

  // Advances a retired communicator. Returns whether all that this rank sent, or was sent, has
  // arrived.
  bool drain() {
    discard_arrivals();
    discarded.remove_if([](Discarded& message) { return is_complete(message.request); });
    adopted.remove_if([&](MPI_Request& request) { return settle(request); });
    const bool is_counted = is_complete(counting);
    return sweep_outbox() && discarded.empty() && adopted.empty() && is_counted &&
           received == expected;
  }

  void retire() {
    if (!std::exchange(is_open, false)) return;
    is_retired = true;
    before_end = nullptr;
    MPI_Ireduce_scatter_block(sent.data(), &expected, 1, MPI_INT64_T, MPI_SUM, comm, &counting);
  }

  // Frees a retired communicator if all its messages have arrived. Returns true once there is
  // nothing left to do.
  bool try_free() {
    if (!is_retired || !drain()) return false;
    if (may_be_freed) {
      for (auto& [ranks, subgroup] : subgroups) MPI_Comm_free(&subgroup);
      MPI_Comm_free(&comm);
    }
    return true;
  }

  MPI_Comm comm = MPI_COMM_NULL;
  Seconds timeout = {};
  std::vector<int64_t> sent;  // The number of messages sent to each peer.
  int64_t received = 0;
  int64_t expected = 0;
  MPI_Request counting = MPI_REQUEST_NULL;
  std::list<PendingSend> outbox;
  std::list<MPI_Request> adopted;
  std::list<Discarded> discarded;
  std::map<std::vector<int>, MPI_Comm> subgroups;
  std::function<void()> before_end;
  bool may_be_freed = true;
  bool is_open = false;  // This stays false if some rank did not come to make the communicator.
  bool is_retired = false;
};

namespace {

// This flag stands in for MPI_Finalized, which takes a lock that shows in the time of a small
// exchange.
std::atomic<bool> has_finalize_begun = false;
std::atomic<bool> has_stalled = false;

class Registry {
 public:
  // The registry is never destroyed, since static objects may hold communicators, and MPI may still
  // use the states' memory.
  static Registry& all() {
    static Registry& registry = *new Registry;
    return registry;
  }

  std::shared_ptr<Communicator::State> open() {
    const std::lock_guard lock(mutex_);
    return states_.emplace_back(std::make_shared<Communicator::State>());
  }

  void retire(Communicator::State& state) {
    const std::lock_guard lock(mutex_);
    state.retire();
  }

  void try_free() {
    const std::lock_guard lock(mutex_);
    std::erase_if(states_, [](const auto& state) { return state->try_free(); });
  }

  void announce_end() {
    const std::lock_guard lock(mutex_);
    for (const auto& state : states_) {
      if (state->before_end) state->before_end();
    }
  }

 private:
  // MPI_Finalize begins by deleting the attributes of MPI_COMM_SELF.
  Registry() {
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
    for (const auto& state : states_) retire(*state);
    // This waits for the other ranks. MPI_Finalize would do so anyway, and Open MPI's mpirun can
    // hang if one of them aborts while this one is further into MPI_Finalize.
    // The communicators drain together, since ranks need not have them in the same order.
    Seconds timeout = {};
    for (const auto& state : states_) timeout = std::max(timeout, state->timeout);
    wait_until(
        [&] {
          try_free();
          return std::ranges::none_of(states_, &Communicator::State::is_retired);
        },
        timeout);
  }

  std::mutex mutex_;
  std::vector<std::shared_ptr<Communicator::State>> states_;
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

void announce_end_of_mpi() { Registry::all().announce_end(); }

Communicator::Communicator(MPI_Comm parent, const char* operation, Seconds timeout)
    : state_(Registry::all().open()) {
  int size = 0;
  MPI_Comm_size(parent, &size);
  state_->sent.resize(size);
  state_->timeout = timeout;
  MPI_Request request = MPI_REQUEST_NULL;
  check_mpi(MPI_Comm_idup(parent, &state_->comm, &request), "MPI_Comm_idup");
  if (!wait_until([&] { return is_complete(request); }, timeout)) {
    has_stalled = true;
    fail(ErrorCode::kTimeout,
         "%s: not all %d ranks came within %g s; make sure that every rank makes this call, or "
         "raise the timeout (SHARDTENSOR_TIMEOUT, in seconds)%s",
         operation, size, timeout.count(), std::string(timeout_advice()));
  }
  state_->is_open = true;
  check_mpi(MPI_Comm_set_errhandler(state_->comm, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  Registry::all().try_free();
}

Communicator::~Communicator() {
  if (has_finalize_begun) return;
  Registry::all().retire(*state_);
  Registry::all().try_free();
}

MPI_Comm Communicator::handle() const { return state_->comm; }

void Communicator::count_sent(int peer) { ++state_->sent[peer]; }

void Communicator::count_received() { ++state_->received; }

MPI_Comm Communicator::subgroup(const std::vector<int>& ranks) {
  if (const auto found = state_->subgroups.find(ranks); found != state_->subgroups.end())
    return found->second;
  MPI_Group all = MPI_GROUP_NULL;
  MPI_Group some = MPI_GROUP_NULL;
  MPI_Comm_group(state_->comm, &all);
  MPI_Group_incl(all, static_cast<int>(ranks.size()), ranks.data(), &some);
  MPI_Comm made = MPI_COMM_NULL;
  const int code = MPI_Comm_create_group(state_->comm, some, kSubgroupTag, &made);
  MPI_Group_free(&some);
  MPI_Group_free(&all);
  check_mpi(code, "MPI_Comm_create_group");
  check_mpi(MPI_Comm_set_errhandler(made, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  return state_->subgroups[ranks] = made;
}

bool Communicator::has_subgroup(const std::vector<int>& ranks) const {
  return state_->subgroups.contains(ranks);
}

bool Communicator::adopt(MPI_Request request) {
  if (state_->settle(request)) return true;
  try {
    state_->adopted.push_back(request);
  } catch (const std::bad_alloc&) {
    MPI_Request_free(&request);
    never_free();
  }
  return false;
}

void Communicator::never_free() { state_->may_be_freed = false; }

void Communicator::notify(int peer, const ControlMessage& message) {
  if (has_finalize_begun) return;
  state_->sweep_outbox();
  State::PendingSend& send = state_->outbox.emplace_back(State::PendingSend{message});
  if (MPI_Isend(&send.message, sizeof message, MPI_BYTE, peer, kControlTag, state_->comm,
                &send.request) == MPI_SUCCESS) {
    count_sent(peer);
  }
  // This may be the rank's last MPI call for a while, so it waits for the send. A message this
  // short leaves unless the peer is stuck.
  wait_until([&] { return is_complete(send.request); }, kControlSendTimeout);
}

std::unique_ptr<ControlMessage> Communicator::poll() {
  return has_finalize_begun ? nullptr : state_->poll();
}

void Communicator::before_mpi_ends(std::function<void()> fn) { state_->before_end = std::move(fn); }

}  // namespace shardtensor::internal
