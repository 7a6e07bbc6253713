#pragma once

#include <pthread.h>

#include <csignal>
#include <ctime>

namespace shardtensor::internal {

/// Gloo writes to sockets in a way that raises SIGPIPE once a peer has gone. While this object
/// lives, the signal cannot reach the application on this thread. It never can on the threads that
/// are started meanwhile.
class SigpipeBlock {
 public:
  SigpipeBlock() {
    sigemptyset(&sigpipe_);
    sigaddset(&sigpipe_, SIGPIPE);
    sigset_t before;
    pthread_sigmask(SIG_BLOCK, &sigpipe_, &before);
    was_blocked_ = sigismember(&before, SIGPIPE) == 1;
  }

  SigpipeBlock(const SigpipeBlock&) = delete;
  SigpipeBlock& operator=(const SigpipeBlock&) = delete;

  ~SigpipeBlock() {
    if (was_blocked_) return;
    const timespec at_once = {};
    sigtimedwait(&sigpipe_, nullptr, &at_once);
    pthread_sigmask(SIG_UNBLOCK, &sigpipe_, nullptr);
  }

 private:
  sigset_t sigpipe_ = {};
  bool was_blocked_ = false;
};

}  // namespace shardtensor::internal
