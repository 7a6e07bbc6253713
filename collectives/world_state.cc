#include "shardtensor/collectives/world_state.h"

#include <absl/strings/numbers.h>

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "shardtensor/base/fail.h"
#include "shardtensor/collectives/gloo/connect.h"
#include "shardtensor/collectives/gloo/gloo_transport.h"
#include "shardtensor/collectives/host_group.h"
#include "shardtensor/collectives/metadata.h"
#include "shardtensor/collectives/threads/thread_transport.h"

namespace shardtensor::internal {
namespace {

Seconds overridden(Seconds timeout) {
  const char* text = std::getenv("SHARDTENSOR_TIMEOUT");
  if (text == nullptr || *text == '\0') return timeout;
  double seconds = 0;
  if (!absl::SimpleAtod(text, &seconds) || !(seconds > 0)) {
    fail_argument("World: SHARDTENSOR_TIMEOUT is \"%s\"; set it to a positive number of seconds",
                  text);
  }
  return Seconds(seconds);
}

}  // namespace

WorldState::WorldState(Seat seat) : open_mpi_(std::move(seat.open_mpi)) {
  auto channel =
      std::make_shared<Channel>(std::move(seat.control), seat.rank, seat.size, siblings_);
  channels_.push_back(channel);
  control_ = make_host_group(std::move(channel), groups_made_, overridden(kDefaultTimeout));
}

std::unique_ptr<ProcessGroup> WorldState::connect(const char* operation, Backend backend,
                                                  Seconds timeout) {
  if (backend != Backend::kGloo && backend != Backend::kMpi) {
    fail(ErrorCode::kUnavailable, "%s: this build has no %s backend; use kGloo or kMpi", operation,
         to_string(backend));
  }
  if (backend == Backend::kMpi && size() > 1 && !open_mpi_) {
    fail(ErrorCode::kUnavailable,
         "%s: the mpi backend needs a job that mpirun started, and these %d ranks are threads; use "
         "kGloo",
         operation, size());
  }
  std::shared_ptr<Channel>& channel = current_.at(static_cast<size_t>(backend));
  const uint8_t is_usable = channel != nullptr && !channel->has_failed() ? 1 : 0;
  if (std::ranges::min(gather_values(*control_, operation, is_usable)) == 0) {
    channel = open_channel(operation, backend);
    std::erase_if(channels_, [](const std::weak_ptr<Channel>& old) { return old.expired(); });
    channels_.push_back(channel);
  }
  return make_host_group(channel, ++groups_made_, overridden(timeout));
}

std::shared_ptr<Channel> WorldState::open_channel(const char* operation, Backend backend) {
  std::unique_ptr<Transport> transport;
  if (size() == 1) {
    transport = std::move(make_thread_job(1).front().control);
  } else if (backend == Backend::kMpi) {
    transport = open_mpi_();
  } else {
    transport =
        make_gloo_transport(connect_gloo(*control_, operation, overridden(kDefaultTimeout)));
  }
  return std::make_shared<Channel>(std::move(transport), rank(), size(), siblings_);
}

// A rank that threw may have skipped calls in which others wait for it, so it rejects at once. The
// others do too when they learn of the error, which leaves the meshes usable if none was waiting.
void WorldState::agree(const std::function<void()>& fn) {
  const auto reject = [&](const Error* announced) {
    for (const std::shared_ptr<Channel>& channel : current_) {
      if (channel != nullptr) channel->reject(control_->ranks(), announced);
    }
  };
  const std::optional<Error> own = error_from(fn);
  if (own) reject(&*own);
  try {
    throw_first_error(*control_, "agree", own);
  } catch (const Error&) {
    if (!own) reject(nullptr);
    throw;
  }
}

void WorldState::close() {
  for (const std::weak_ptr<Channel>& held : channels_) {
    if (const std::shared_ptr<Channel> channel = held.lock()) channel->close();
  }
}

}  // namespace shardtensor::internal
