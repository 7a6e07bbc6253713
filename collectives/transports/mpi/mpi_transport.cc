#include "shardtensor/collectives/transports/mpi/mpi_transport.h"

#include <chrono>
#include <thread>
#include <utility>
#include <vector>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/collectives/transports/mpi/runtime.h"
#include "shardtensor/collectives/transports/request_table.h"

namespace shardtensor::internal {
namespace {

using Clock = std::chrono::steady_clock;

// `progress` probes a tag that nothing uses, since a probe that finds a message need not advance
// the other requests.
constexpr int kUnusedTag = Transport::kFirstTag - 1;

constexpr int kSpinsPerClockRead = 64;
constexpr std::chrono::microseconds kSpinTime{200};
constexpr std::chrono::microseconds kSleep{100};

MPI_Datatype mpi_type_of(DType dtype) {
  switch (dtype) {
    case DType::kFloat32:
      return MPI_FLOAT;
    case DType::kFloat64:
      return MPI_DOUBLE;
    case DType::kUInt32:
      return MPI_UINT32_T;
    case DType::kUInt64:
      return MPI_UINT64_T;
    default:
      return MPI_BYTE;
  }
}

class MpiTransport final : public Transport {
 public:
  explicit MpiTransport(std::unique_ptr<Communicator> communicator)
      : communicator_(std::move(communicator)), comm_(communicator_->handle()) {}

  Traits traits() const override {
    // Within a host, Open MPI's eager limit is 4 KiB, including its own header.
    return {.chunk_bytes = 256 << 10,
            .window = 2,
            .has_wide_tags = false,
            .eager_bytes = 4032,
            .can_cancel_sends = false};
  }

  Request send(int peer, uint64_t tag, const std::byte* data, int64_t bytes) override {
    check_is_running();
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Isend(data, static_cast<int>(bytes), MPI_BYTE, peer, static_cast<int>(tag), comm_,
                        &request),
              "MPI_Isend");
    communicator_->count_sent(peer);
    return requests_.add({request, Pending::kSend});
  }

  Request receive(int peer, uint64_t tag, std::byte* data, int64_t bytes) override {
    check_is_running();
    MPI_Request request = MPI_REQUEST_NULL;
    check_mpi(MPI_Irecv(data, static_cast<int>(bytes), MPI_BYTE, peer, static_cast<int>(tag), comm_,
                        &request),
              "MPI_Irecv");
    communicator_->count_received();
    return requests_.add({request, Pending::kReceive});
  }

  Request start_collective(const Collective& call) override {
    check_is_running();
    MPI_Comm comm = communicator_->subgroup(call.ranks);
    MPI_Datatype type = mpi_type_of(call.dtype);
    MPI_Request request = MPI_REQUEST_NULL;
    if (call.root) {
      check_mpi(MPI_Ibcast(call.output, call.count, type, *call.root, comm, &request),
                "MPI_Ibcast");
    } else {
      check_mpi(MPI_Iallreduce(call.input, call.output, call.count, type, MPI_SUM, comm, &request),
                "MPI_Iallreduce");
    }
    return requests_.add({request, Pending::kCollective});
  }

  bool is_first_collective(const std::vector<int>& ranks) const override {
    return !communicator_->has_subgroup(ranks);
  }

  // The wait spins, then yields, and sleeps in short steps once a whole tick has passed with no
  // progress.
  bool wait(Request request) override {
    check_is_running();
    if (spin(request, kSpinsPerClockRead)) return true;
    const Clock::time_point began = Clock::now();
    for (Clock::duration waited = {}; waited < kTick; waited = Clock::now() - began) {
      if (is_idle_) {
        std::this_thread::sleep_for(kSleep);
      } else if (waited > kSpinTime) {
        std::this_thread::yield();
      }
      if (spin(request, kSpinsPerClockRead)) return true;
    }
    is_idle_ = true;
    return false;
  }

  bool progress() override {
    if (requests_.empty() || has_mpi_ended()) return false;
    int has_come = 0;
    MPI_Iprobe(MPI_ANY_SOURCE, kUnusedTag, comm_, &has_come, MPI_STATUS_IGNORE);
    return true;
  }

  void check_is_running() const override {
    if (has_mpi_ended()) {
      fail(ErrorCode::kUnavailable, "MPI has been finalised; communicate before MPI_Finalize");
    }
  }

  void notify(int peer, const ControlMessage& message) override {
    communicator_->notify(peer, message);
  }

  std::unique_ptr<ControlMessage> poll() override { return communicator_->poll(); }

  // Only a receive that has not begun can be cancelled.
  bool abandon(const ControlMessage& /*failure*/) override {
    if (has_mpi_ended()) return true;
    bool are_all_stopped = true;
    for (Pending& pending : requests_.take_all()) {
      if (pending.request == MPI_REQUEST_NULL) continue;
      if (pending.kind == Pending::kReceive) MPI_Cancel(&pending.request);
      if (pending.kind != Pending::kCollective) {
        are_all_stopped &= communicator_->adopt(pending.request);
        continue;
      }
      // A collective that some rank has not joined never ends, and MPI forbids freeing its request.
      int is_done = 0;
      MPI_Test(&pending.request, &is_done, MPI_STATUS_IGNORE);
      are_all_stopped &= is_done != 0;
      communicator_->never_free();
    }
    return are_all_stopped;
  }

  std::string_view advice() const override { return timeout_advice(); }

  void before_forced_end(const std::function<void()>& fn) override {
    communicator_->before_mpi_ends(fn);
  }

 private:
  struct Pending {
    enum Kind : uint8_t { kSend, kReceive, kCollective };

    MPI_Request request = MPI_REQUEST_NULL;
    Kind kind = kSend;
  };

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

  std::unique_ptr<Communicator> communicator_;
  MPI_Comm comm_;
  bool is_idle_ = false;
  RequestTable<Pending> requests_;
};

}  // namespace

std::unique_ptr<Transport> make_mpi_transport(std::unique_ptr<Communicator> communicator) {
  return std::make_unique<MpiTransport>(std::move(communicator));
}

}  // namespace shardtensor::internal
