#pragma once

#include <functional>
#include <string>
#include <vector>

#include "shardtensor/mesh/device_mesh.h"
#include "tools/bench/run_benchmark.h"

namespace shardtensor::tools {

/// This figure is not a time, but a sum of our result that a peer has to reach too.
inline constexpr const char* kChecksum = "checksum";

/// One piece of a simulation code, timed beside what an expert would write.
struct SimulationCase {
  std::string name;
  /// The mesh has all ranks along one axis, on the MPI backend. Our variant is named `kOurs`.
  std::function<Times(const DeviceMesh& mesh, int rounds)> time;
};

/// A file enters its cases in the benchmark by defining a constant of this type.
struct SimulationCases {
  explicit SimulationCases(const std::vector<SimulationCase>& cases);
};

}  // namespace shardtensor::tools
