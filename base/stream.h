#pragma once

#include "shardtensor/base/device.h"

// A `cudaStream_t` points to this struct.
struct CUstream_st;  // NOLINT(readability-identifier-naming)

namespace shardtensor {

/// A `Stream` names one of the program's CUDA streams. That stream has to outlive the tensors that
/// are made or recorded on it.
struct Stream {
  Device device = {};
  /// The handle is a `cudaStream_t`. Null means the device's default stream.
  CUstream_st* handle = nullptr;

  friend bool operator==(const Stream&, const Stream&) = default;
};

/// Returns the stream on which this thread's calls put their work for `device`. That is the default
/// stream, unless a `StreamGuard` has chosen another.
Stream current_stream(Device device);

/// While a guard lives, its stream is the current one of that device on this thread. The program
/// has to order the stream after any work on other streams that it needs.
class StreamGuard {
 public:
  [[nodiscard]] explicit StreamGuard(Stream stream);
  StreamGuard(const StreamGuard&) = delete;
  StreamGuard& operator=(const StreamGuard&) = delete;
  ~StreamGuard();

 private:
  friend Stream current_stream(Device device);

  Stream stream_;
  const StreamGuard* outer_;
};

/// Waits for the work on `stream`, and does nothing if its device is the CPU. Throws if an NCCL
/// mesh on that device has failed, since a failure leaves results unset.
void synchronize(Stream stream);

}  // namespace shardtensor
