#pragma once

#include <shardtensor/shardtensor.h>

namespace heat {

/// The example's two loops, compiled for one kind of device.
struct Loops {
  /// Takes one time step from `u`, which has ghost cells, to `next`.
  void (*step)(const shardtensor::ShardTensor& next, const shardtensor::ShardTensor& u);
  /// Sets `out` to |a - b|.
  void (*distance)(const shardtensor::ShardTensor& out, const shardtensor::ShardTensor& a,
                   const shardtensor::ShardTensor& b);
};

/// Returns the loops for a device. step.cc is compiled twice, by nvcc for GPUs and by the C++
/// compiler for CPUs, because nvcc calls a lambda on the CPU through a pointer, which is slow.
Loops loops_for(shardtensor::Device device);

Loops loops_from_nvcc();

}  // namespace heat
