#include "shardtensor/base/stream.h"

#include "shardtensor/base/gpu/events.h"
#include "shardtensor/base/util/fail.h"

namespace shardtensor {
namespace {

thread_local const StreamGuard* innermost = nullptr;

}  // namespace

Stream current_stream(Device device) {
  for (const StreamGuard* guard = innermost; guard != nullptr; guard = guard->outer_) {
    if (guard->stream_.device == device) return guard->stream_;
  }
  return {device};
}

StreamGuard::StreamGuard(Stream stream) : stream_(stream), outer_(innermost) {
  if (stream.device.is_cpu() && stream.handle != nullptr) {
    internal::fail_argument("StreamGuard: the stream's device is cpu; pass the GPU that it is on");
  }
  innermost = this;
}

StreamGuard::~StreamGuard() { innermost = outer_; }

void synchronize(Stream stream) {
  if (!stream.device.is_cpu()) internal::cuda::wait_for("synchronize", stream);
}

}  // namespace shardtensor
