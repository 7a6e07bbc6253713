#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <vector>

#include "shardtensor/base/stream.h"

namespace shardtensor::test {

/// What a test can ask of the doubles. They report 8 GPUs, and do a stream's work only when
/// something waits for it. A broken rule ends the process, unless a test is collecting those.
class DoubleControls {
 public:
  struct Counts {
    int64_t calls = 0;
    int64_t launches = 0;
    int64_t groups = 0;
    int64_t collectives = 0;
    /// Of events, by this thread.
    int64_t queries = 0;
    int64_t communicators_alive = 0;
  };

  virtual Counts counts() = 0;
  /// Puts `work` on a stream, as a kernel of the host's own.
  virtual void enqueue(Stream stream, std::function<void()> work) = 0;
  /// The rules that were broken while `fn` ran.
  virtual std::vector<std::string> violations_in(const std::function<void()>& fn) = 0;
  /// Makes the communicators on a GPU report an error, as after a lost connection.
  virtual void cut_off(Device device) = 0;

 protected:
  ~DoubleControls() = default;
};

}  // namespace shardtensor::test

extern "C" shardtensor::test::DoubleControls* shardtensor_double_controls();
