#include "shardtensor/collectives/trace/traced_call.h"

#include <exception>

namespace shardtensor::internal {

void TracedCall::begin(const WorldState& world, const char* operation) {
  record_ = std::make_unique<Record>(Record{
      world, operation, Trace::Clock::now(), world.traffic(), std::uncaught_exceptions(), {}});
}

void TracedCall::end() noexcept try {
  auto& [world, operation, began, before, exceptions_before, arguments] = *record_;
  const Traffic total = world.traffic();
  const int64_t sent = total.bytes_sent - before.bytes_sent;
  const int64_t received = total.bytes_received - before.bytes_received;
  arguments.emplace_back("bytes_sent", sent);
  arguments.emplace_back("bytes_received", received);
  if (std::uncaught_exceptions() > exceptions_before) arguments.emplace_back("outcome", "threw");
  world.trace()->span("operation", operation, began, arguments);
  if (sent + received != 0) world.trace()->count(total);
} catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): no memory is left for the event.
}

}  // namespace shardtensor::internal
