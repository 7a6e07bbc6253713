#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "shardtensor/base/stream.h"

namespace shardtensor::test {

/// Tests control the fakes of CUDA and NCCL through this interface. The fakes report 8 GPUs, and do
/// a stream's work only when something waits for it. Breaking one of CUDA's or NCCL's rules ends
/// the process, except within `violations_in`.
class FakeControls {
 public:
  struct Counts {
    int64_t calls = 0;
    int64_t launches = 0;
    int64_t groups = 0;
    int64_t collectives = 0;
    /// This counts the calling thread's queries of events.
    int64_t queries = 0;
    int64_t communicators_alive = 0;
  };

  virtual Counts counts() = 0;
  /// Puts `work` on a stream, as if it were one of the host program's own kernels.
  virtual void enqueue(Stream stream, std::function<void()> work) = 0;
  /// Runs `fn`, and returns the rules that were broken meanwhile.
  virtual std::vector<std::string> violations_in(const std::function<void()>& fn) = 0;
  /// Makes the communicators on a GPU report an error, as after a lost connection.
  virtual void disconnect(Device device) = 0;

 protected:
  ~FakeControls() = default;
};

}  // namespace shardtensor::test

extern "C" shardtensor::test::FakeControls* shardtensor_fake_controls();
