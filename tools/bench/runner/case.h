#pragma once

#include <functional>
#include <string>
#include <vector>

#include "shardtensor/mesh/device_mesh.h"
#include "tools/bench/run_benchmark.h"

namespace shardtensor::tools {

/// This figure is not a time, but a sum of our result that a peer has to reach too.
inline constexpr const char* kChecksum = "checksum";
// Nor are these, which count what the first rank sends in one call, and its memory.
inline constexpr const char* kBytesSent = "bytes sent";
inline constexpr const char* kMessagesSent = "messages sent";
inline constexpr const char* kPeakBytes = "peak bytes";

/// One piece of work, timed beside any baselines that are written in C++.
struct BenchCase {
  std::string name;
  /// The mesh has all ranks along one axis, on the MPI backend. Our variant is named `kOurs`.
  std::function<Times(const DeviceMesh& mesh, int rounds)> time;
};

/// A file enters its cases in the benchmark by defining a constant of this type.
struct RegisteredCases {
  explicit RegisteredCases(const std::vector<BenchCase>& cases);
};

}  // namespace shardtensor::tools
