#pragma once

#include <shardtensor/shardtensor.h>

#include "tests/fake_cuda/controls.h"

namespace shardtensor::test {

/// The doubles, if SHARDTENSOR_CUDA_LIBRARY names them, and else null. Makes no CUDA call.
DoubleControls* doubles();

/// How many GPUs, real or not, this process can use.
int gpu_count();

/// For a property test. A real NCCL takes a second and much memory for each new set of ranks.
inline int nccl_trials() { return doubles() != nullptr ? 100 : 40; }

/// Each marks the current case as skipped if it says no.
bool has_gpu();
bool has_doubles();

/// A view on `device` of a copy of the tensor's storage, with the same strides and offset.
Tensor moved_to(Device device, const Tensor& tensor);

/// A stream of the program's own.
class OwnStream {
 public:
  explicit OwnStream(Device device);
  OwnStream(const OwnStream&) = delete;
  OwnStream& operator=(const OwnStream&) = delete;
  ~OwnStream();

  const Stream stream;
};

}  // namespace shardtensor::test
