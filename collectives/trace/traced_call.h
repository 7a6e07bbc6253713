#pragma once

#include "shardtensor/base/export.h"
#include "shardtensor/collectives/trace/trace.h"
#include "shardtensor/collectives/world.h"
#include "shardtensor/collectives/world_state.h"

namespace shardtensor::internal {

/// Records a public call, with the bytes that it moved, in the world's trace if there is one.
class TracedCall {
 public:
  TracedCall(const World& world, const char* operation)
      : trace_(world.state().trace()), world_(world.state()), operation_(operation) {
    if (trace_ != nullptr) begin();
  }
  /// `subject` is what the call works on, and has a `to_string`.
  template <typename Subject>
  TracedCall(const World& world, const char* operation, const Subject& subject)
      : TracedCall(world, operation) {
    if (trace_ != nullptr) arguments_.emplace_back("on", to_string(subject));
  }
  TracedCall(const TracedCall&) = delete;
  TracedCall& operator=(const TracedCall&) = delete;
  ~TracedCall() {
    if (trace_ != nullptr) end();
  }

 private:
  SHARDTENSOR_EXPORT void begin();
  SHARDTENSOR_EXPORT void end() noexcept;

  Trace* trace_;
  const WorldState& world_;
  const char* operation_;
  Trace::Clock::time_point began_;
  Traffic before_;
  int exceptions_before_ = 0;
  Trace::Arguments arguments_;
};

}  // namespace shardtensor::internal
