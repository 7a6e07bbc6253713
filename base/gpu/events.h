#pragma once

#include <absl/functional/function_ref.h>

#include <functional>
#include <memory>

#include "shardtensor/base/export.h"
#include "shardtensor/base/gpu/driver.h"

namespace shardtensor::internal::cuda {

/// An event marks the moment at which a stream has done the work that it has now. Copies refer to
/// the same event.
class Event {
 public:
  SHARDTENSOR_EXPORT explicit Event(Stream stream);

  Device device() const { return device_; }
  bool has_happened() const { return driver().has_happened(handle_.get(), device_); }
  /// Makes the later work of `stream` wait for the event. The host does not wait.
  void block_stream(Stream stream) const { driver().wait_event(stream, handle_.get()); }

 private:
  Device device_;
  std::shared_ptr<CUevent_st> handle_;
};

/// Calls `is_done` until it returns true. It spins at first, and later sleeps between calls.
void poll_until(absl::FunctionRef<bool()> is_done);

/// Blocks the host until `stream` has done its work so far. If a `DeviceCheck` of the stream's
/// device fails before or during the wait, this throws an error that names `operation`.
void wait_for(const char* operation, Stream stream);
void wait_for(const char* operation, const Event& end);

/// A device check throws, naming the operation, if the results on a device cannot be trusted. Any
/// thread may call it. `is_done` says whether the work that is being waited for has finished.
using DeviceCheck = std::function<void(const char* operation, bool is_done)>;

/// Makes every wait for `device` run the check, until the check expires.
void register_device_check(Device device, std::weak_ptr<const DeviceCheck> check);

/// Runs `fn` and ignores its errors. This is for clean-up, which must not throw, and which fails
/// only once CUDA has shut down or the device has failed.
void ignore_errors(absl::FunctionRef<void()> fn) noexcept;

}  // namespace shardtensor::internal::cuda
