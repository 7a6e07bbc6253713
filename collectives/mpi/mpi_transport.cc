#include "shardtensor/collectives/mpi/mpi_transport.h"

#include <array>
#include <atomic>
#include <chrono>
#include <mutex>
#include <thread>
#include <tuple>
#include <vector>

#include "shardtensor/base/fail.h"
#include "shardtensor/collectives/request_table.h"

namespace shardtensor::internal {
namespace {

using Clock = std::chrono::steady_clock;

constexpr int kNoticeTag = 0;
constexpr int kSpinsPerClockRead = 64;
constexpr std::chrono::microseconds kSpinAlone{200};
constexpr std::chrono::microseconds kNap{100};

// MPI_Finalized takes a lock, which shows in a small exchange. MPI_Finalize begins by deleting the
// attributes of MPI_COMM_SELF, so one of those tells us instead.
std::atomic<bool> has_finalize_begun = false;

void watch_for_finalize() {
  const auto on_delete = [](MPI_Comm /*self*/, int /*key*/, void* /*value*/, void* /*extra*/) {
    has_finalize_begun = true;
    return MPI_SUCCESS;
  };
  int key = MPI_KEYVAL_INVALID;
  MPI_Comm_create_keyval(MPI_COMM_NULL_COPY_FN, on_delete, &key, nullptr);
  MPI_Comm_set_attr(MPI_COMM_SELF, key, nullptr);
}

class MpiTransport final : public Transport {
 public:
  MpiTransport(MPI_Comm comm, bool is_borrowed) : comm_(comm), is_borrowed_(is_borrowed) {}

  ~MpiTransport() override {
    // A stray message could reach whichever communicator reused this one's context.
    if (!may_have_strays_ && !has_finalize_begun) MPI_Comm_free(&comm_);
  }

  Traits traits() const override {
    // Within a host, Open MPI's eager limit is 4 KiB with its own header.
    return {.chunk_bytes = 256 << 10, .window = 2, .has_wide_tags = false, .eager_bytes = 4032};
  }

  Request send(int peer, uint64_t tag, const std::byte* data, int64_t bytes) override {
    require_mpi();
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Isend(data, static_cast<int>(bytes), MPI_BYTE, peer, static_cast<int>(tag), comm_,
                        &request),
              "MPI_Isend");
    return requests_.add({request, false});
  }

  Request receive(int peer, uint64_t tag, std::byte* data, int64_t bytes) override {
    require_mpi();
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Irecv(data, static_cast<int>(bytes), MPI_BYTE, peer, static_cast<int>(tag), comm_,
                        &request),
              "MPI_Irecv");
    return requests_.add({request, true});
  }

  // Spins, then yields, and once a whole tick has passed with no news, naps.
  bool wait(Request request) override {
    require_mpi();
    if (spin(request, kSpinsPerClockRead)) return true;
    const Clock::time_point began = Clock::now();
    for (Clock::duration waited = {}; waited < kTick; waited = Clock::now() - began) {
      if (is_idle_) {
        std::this_thread::sleep_for(kNap);
      } else if (waited > kSpinAlone) {
        std::this_thread::yield();
      }
      if (spin(request, kSpinsPerClockRead)) return true;
    }
    is_idle_ = true;
    return false;
  }

  void notify(int peer, const Notice& notice) override {
    if (has_finalize_begun) return;
    may_have_strays_ = true;
    auto sent = std::make_unique<Notice>(notice);
    MPI_Request request = MPI_REQUEST_NULL;
    int is_done = 0;
    if (MPI_Isend(sent.get(), sizeof notice, MPI_BYTE, peer, kNoticeTag, comm_, &request) !=
        MPI_SUCCESS) {
      return;
    }
    // A message this short leaves at once unless the peer is stuck. Then MPI keeps its memory.
    const Clock::time_point deadline = Clock::now() + std::chrono::milliseconds(1);
    while (is_done == 0 && Clock::now() < deadline) MPI_Test(&request, &is_done, MPI_STATUS_IGNORE);
    if (is_done == 0) {
      MPI_Request_free(&request);
      std::ignore = sent.release();
    }
  }

  std::unique_ptr<Notice> poll() override {
    if (has_finalize_begun) return nullptr;
    int has_come = 0;
    MPI_Message message = MPI_MESSAGE_NULL;
    MPI_Improbe(MPI_ANY_SOURCE, kNoticeTag, comm_, &has_come, &message, MPI_STATUS_IGNORE);
    if (has_come == 0) return nullptr;
    may_have_strays_ = true;
    auto notice = std::make_unique<Notice>();
    MPI_Mrecv(notice.get(), sizeof(Notice), MPI_BYTE, &message, MPI_STATUS_IGNORE);
    return notice;
  }

  // Only a receive that has not begun can be cancelled.
  bool abandon(const Notice& /*failure*/) override {
    may_have_strays_ = true;
    if (has_finalize_begun) return true;
    bool are_all_stopped = true;
    for (Pending& pending : requests_.take_all()) {
      if (pending.request == MPI_REQUEST_NULL) continue;
      if (pending.is_receive) MPI_Cancel(&pending.request);
      int is_done = 0;
      MPI_Test(&pending.request, &is_done, MPI_STATUS_IGNORE);
      if (is_done == 0) {
        MPI_Request_free(&pending.request);
        are_all_stopped = false;
      }
    }
    return are_all_stopped;
  }

  std::string_view advice() const override {
    return is_borrowed_ ? ". MPI cannot cancel a transfer: keep borrowed arrays alive, and end the "
                          "job with MPI_Abort, since MPI_Finalize may block"
                        : "";
  }

 private:
  struct Pending {
    MPI_Request request = MPI_REQUEST_NULL;
    bool is_receive = false;
  };

  static void require_mpi() {
    if (has_finalize_begun) {
      fail(ErrorCode::kUnavailable, "MPI has been finalised; communicate before MPI_Finalize");
    }
  }

  bool spin(Request request, int times) {
    int is_done = 0;
    for (int spin = 0; spin < times && is_done == 0; ++spin) {
      check_mpi(MPI_Test(&requests_[request].request, &is_done, MPI_STATUS_IGNORE), "MPI_Test");
    }
    if (is_done == 0) return false;
    requests_.remove(request);
    is_idle_ = false;
    return true;
  }

  MPI_Comm comm_;
  bool is_borrowed_;
  bool is_idle_ = false;
  bool may_have_strays_ = false;
  RequestTable<Pending> requests_;
};

}  // namespace

bool is_mpi_running() {
  int was_initialized = 0;
  int was_finalized = 0;
  MPI_Initialized(&was_initialized);
  MPI_Finalized(&was_finalized);
  return was_initialized != 0 && was_finalized == 0;
}

void check_mpi(int code, const char* call) {
  if (code == MPI_SUCCESS) return;
  std::array<char, MPI_MAX_ERROR_STRING> text = {};
  int length = 0;
  MPI_Error_string(code, text.data(), &length);
  fail(ErrorCode::kTransport, "%s failed: %s", call, text.data());
}

MPI_Comm duplicate(MPI_Comm comm) {
  MPI_Comm copy = MPI_COMM_NULL;
  check_mpi(MPI_Comm_dup(comm, &copy), "MPI_Comm_dup");
  check_mpi(MPI_Comm_set_errhandler(copy, MPI_ERRORS_RETURN), "MPI_Comm_set_errhandler");
  return copy;
}

std::unique_ptr<Transport> make_mpi_transport(MPI_Comm comm, bool is_borrowed) {
  static std::once_flag once;
  std::call_once(once, watch_for_finalize);
  return std::make_unique<MpiTransport>(comm, is_borrowed);
}

}  // namespace shardtensor::internal
