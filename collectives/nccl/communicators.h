#pragma once

#include <absl/functional/function_ref.h>

#include <atomic>
#include <deque>
#include <map>
#include <memory>
#include <mutex>
#include <optional>
#include <vector>

#include "shardtensor/base/error.h"
#include "shardtensor/base/gpu/events.h"
#include "shardtensor/base/util/periodic_timer.h"
#include "shardtensor/collectives/fault/timeout.h"

namespace shardtensor::internal {

/// One rank's NCCL communicators, which share one GPU and one stream so that their work keeps its
/// order. A thread watches that work, and at an error or a missed deadline aborts them all, which
/// frees whatever waits for the GPU. Calls then do nothing. Thread-safe.
class Communicators {
 public:
  struct Call {
    const char* operation;
    Seconds timeout;
    std::vector<int> peers;  ///< World ranks, for the error.
  };
  /// Called while the host waits for NCCL. It has to throw once `failure` is set.
  using Check = absl::FunctionRef<void()>;

  Communicators(int rank, Device device);
  ~Communicators();

  std::optional<Error> failure() const;

  /// The one of these world ranks, in this order, or null.
  ncclComm* find(const std::vector<int>& ranks) const;
  /// Collective over `ranks`.
  ncclComm* join(const Call& call, const std::vector<int>& ranks, const cuda::Nccl::Id& id,
                 Check check);

  /// Has `issue` put work for `communicator` on the stream that it is given, after the work so far
  /// on the current stream. Returns its end, without waiting for the GPU.
  cuda::Event enqueue(Call call, ncclComm* communicator, absl::FunctionRef<void(Stream)> issue,
                      Check check);

  /// Does not wait for NCCL, which may itself wait for other ranks to abort.
  void abort(const Error& error);
  /// Lets the work end, and frees the communicators.
  void close(Check check);

 private:
  struct EnqueuedCall {
    EnqueuedCall(Call made, cuda::Event start, cuda::Event end)
        : call(std::move(made)), ready(std::move(start)), done(std::move(end)) {}

    Call call;
    cuda::Event ready;  // Its time counts from then.
    cuda::Event done;
    std::atomic<bool> is_ready = false;
    Seconds waited = {};
  };

  /// Runs `fn` under the lock, unless there is a failure. What it throws becomes the failure.
  bool guarded(const char* operation, absl::FunctionRef<bool()> fn);
  void wait_until_ready(const Call& call, ncclComm* communicator, Check check);
  void keep_deadline();
  /// Forgets finished work, and says how much is left.
  size_t follow_work();
  Error overdue(const Call& call) const;
  void abort_locked(const Error& error);

  int rank_;
  Stream stream_;
  mutable std::mutex mutex_;
  std::map<std::vector<int>, ncclComm*> by_ranks_;
  std::deque<std::shared_ptr<EnqueuedCall>> in_flight_;
  std::optional<Error> failure_;
  std::shared_ptr<std::atomic<int>> aborts_running_ = std::make_shared<std::atomic<int>>(0);
  // A CUDA call can block behind one that waits for the GPU, such as the loading of a kernel. So
  // the thread that keeps deadlines makes none, and none is made under the lock but NCCL's own.
  std::atomic<int> ticks_since_followed_ = 0;
  std::optional<PeriodicTimer> follower_;
  std::optional<PeriodicTimer> watchdog_;
};

}  // namespace shardtensor::internal
