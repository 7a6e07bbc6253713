#include "tools/bench/models/measuring.h"

#include <algorithm>
#include <chrono>

namespace shardtensor::tools {

ShardTensor scrambled(const DeviceMesh& mesh, const Shape& shape, uint64_t seed, DType dtype,
                      Placement placement) {
  const auto value_at = [&](const Shape& index) {
    uint64_t bits = 0;
    for (int dim = 0; dim < shape.size(); ++dim) bits = bits * shape[dim] + index[dim];
    bits = (bits + (seed << 32)) * 0x9E3779B97F4A7C15;
    bits = (bits ^ (bits >> 32)) * 0xBF58476D1CE4E5B9;
    return static_cast<double>(bits >> 40) * 0x1p-22 - 2;
  };
  return astype(from_function<float>(ShardSpec(mesh, shape, {placement}), value_at), dtype);
}

ShardTensor scrambled_indices(const DeviceMesh& mesh, const Shape& shape, int64_t bound) {
  return astype((scrambled(mesh, shape, 9, DType::kFloat64) + 2) / 4 * bound, DType::kInt64);
}

Times measure(const DeviceMesh& mesh, int rounds, const std::function<ShardTensor()>& run) {
  using Clock = std::chrono::steady_clock;
  const auto checksum = sum(abs(astype(run().detach(), DType::kFloat64))).item<double>();
  const Traffic before = mesh.world().traffic();
  const Clock::time_point start = Clock::now();
  run();
  const std::chrono::duration<double> once = Clock::now() - start;
  const Traffic after = mesh.world().traffic();

  // A sample takes about 20 ms, with the same number of calls on every rank.
  const Tensor own = from_vector({std::clamp(0.02 / once.count(), 1.0, 1000.0)}, {1});
  const auto calls = static_cast<int>(min(from_local(own, mesh, {Shard(0)})).item<double>());
  Times times = run_benchmark({{kOurs, run, [] { return true; }}}, rounds, calls);
  times[kChecksum] = checksum;
  if (mesh.world().size() > 1) {
    times[kBytesSent] = static_cast<double>(after.bytes_sent - before.bytes_sent);
    times[kMessagesSent] = static_cast<double>(after.messages_sent - before.messages_sent);
  }
  return times;
}

}  // namespace shardtensor::tools
