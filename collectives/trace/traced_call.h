#pragma once

#include <memory>

#include "shardtensor/base/export.h"
#include "shardtensor/collectives/trace/trace.h"
#include "shardtensor/collectives/world.h"
#include "shardtensor/collectives/world_state.h"

namespace shardtensor::internal {

/// Records a public call, with the bytes that it moved, in the world's trace if there is one.
class TracedCall {
 public:
  TracedCall(const World& world, const char* operation) {
    if (world.state().trace() != nullptr) begin(world.state(), operation);
  }

  /// `subject` is what the call works on, and has a `to_string`.
  template <typename Subject>
  TracedCall(const World& world, const char* operation, const Subject& subject)
      : TracedCall(world, operation) {
    if (record_ != nullptr) record_->arguments.emplace_back("on", to_string(subject));
  }
  TracedCall(const TracedCall&) = delete;
  TracedCall& operator=(const TracedCall&) = delete;
  ~TracedCall() {
    if (record_ != nullptr) end();
  }

 private:
  struct Record {
    const WorldState& world;
    const char* operation;
    Trace::Clock::time_point began;
    Traffic before;
    int exceptions_before;
    Trace::Arguments arguments;
  };

  SHARDTENSOR_EXPORT void begin(const WorldState& world, const char* operation);
  SHARDTENSOR_EXPORT void end() noexcept;

  // This is null without a trace, which is the usual case.
  std::unique_ptr<Record> record_;
};

}  // namespace shardtensor::internal
