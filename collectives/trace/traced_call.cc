#include "shardtensor/collectives/trace/traced_call.h"

#include <exception>

namespace shardtensor::internal {

void TracedCall::begin() {
  before_ = world_.traffic();
  exceptions_before_ = std::uncaught_exceptions();
  began_ = Trace::Clock::now();
}

void TracedCall::end() noexcept try {
  const Traffic total = world_.traffic();
  const int64_t sent = total.bytes_sent - before_.bytes_sent;
  const int64_t received = total.bytes_received - before_.bytes_received;
  arguments_.emplace_back("bytes_sent", sent);
  arguments_.emplace_back("bytes_received", received);
  if (std::uncaught_exceptions() > exceptions_before_) arguments_.emplace_back("outcome", "threw");
  trace_->span("operation", operation_, began_, arguments_);
  if (sent + received != 0) trace_->count(total);
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): no memory is left for the event.
}

}  // namespace shardtensor::internal
