#pragma once

#include <absl/functional/function_ref.h>

#include <functional>
#include <memory>

#include "shardtensor/base/gpu/driver.h"

namespace shardtensor::internal::cuda {

/// The moment at which a stream has done the work that it has now. Copies share it.
class Event {
 public:
  explicit Event(Stream stream);

  Device device() const { return device_; }
  bool has_happened() const { return driver().has_happened(handle_.get(), device_); }
  /// Makes the later work of `stream` wait for it. The host does not.
  void hold(Stream stream) const { driver().hold_until(stream, handle_.get()); }

 private:
  Device device_;
  std::shared_ptr<CUevent_st> handle_;
};

/// Calls `is_done` until it says yes: at once at first, and later with naps between.
void poll_until(absl::FunctionRef<bool()> is_done);

/// Blocks the host until `stream` has done its work so far. Throws in the name of `operation` if a
/// sentinel of its device does, then or meanwhile.
void wait_for(const char* operation, Stream stream);
void wait_for(const char* operation, const Event& end);

/// Throws in the name of the operation if the work on a device cannot be trusted. Any thread may
/// call it.
using Sentinel = std::function<void(const char* operation)>;

/// `sentinel` guards `device` until it expires.
void post_sentinel(Device device, std::weak_ptr<const Sentinel> sentinel);

/// For clean-up, which cannot throw. It fails only where CUDA has ended or the device has failed.
void attempt(absl::FunctionRef<void()> fn) noexcept;

}  // namespace shardtensor::internal::cuda
