#include "shardtensor/base/stream.h"

#include "shardtensor/base/gpu/events.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/thread_context.h"

namespace shardtensor {

Stream current_stream(Device device) {
  for (const StreamGuard* guard = internal::thread_context.stream_guard; guard != nullptr;
       guard = guard->outer_) {
    if (guard->stream_.device == device) return guard->stream_;
  }
  return {device};
}

StreamGuard::StreamGuard(Stream stream)
    : stream_(stream), outer_(internal::thread_context.stream_guard) {
  if (stream.device.is_cpu() && stream.handle != nullptr) {
    internal::fail_argument("StreamGuard: the stream's device is cpu; pass the GPU that it is on");
  }
  internal::thread_context.stream_guard = this;
}

StreamGuard::~StreamGuard() { internal::thread_context.stream_guard = outer_; }

void synchronize(Stream stream) {
  if (!stream.device.is_cpu()) internal::cuda::wait_for("synchronize", stream);
}

}  // namespace shardtensor
