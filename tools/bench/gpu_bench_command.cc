#include "tools/bench/gpu_bench_command.h"

#include <absl/flags/flag.h>
#include <shardtensor/shardtensor.h>

#include <algorithm>
#include <chrono>
#include <cstdio>
#include <functional>
#include <string>
#include <vector>

#include "examples/common/program.h"
#include "shardtensor/base/gpu/driver.h"
#include "shardtensor/base/strided/assignments.h"
#include "shardtensor/base/util/fail.h"

ABSL_FLAG(int64_t, side, 8192, "the float32 matrix's side, a multiple of 32");
ABSL_FLAG(int32_t, samples, 15, "the number of samples of each contender");

namespace shardtensor::tools {
namespace {

using TimedFunction = std::function<void()>;

constexpr const char* kGpuUsage =
    "usage: shardtensor bench-gpu [OPTIONS]\n"
    "Times the CUDA kernels beside a device-to-device copy and, on several ranks, moves over NCCL.";

constexpr int kCallsPerSample = 10;
constexpr double kPackingTarget = 0.8;

// The median seconds per call of each, taken in turns, on this rank.
std::vector<double> time_in_turns(Device gpu, const std::vector<TimedFunction>& variants) {
  const int rounds = absl::GetFlag(FLAGS_samples);
  std::vector<std::vector<double>> samples(variants.size());
  for (int round = -1; round < rounds; ++round) {
    for (size_t index = 0; index < variants.size(); ++index) {
      synchronize(current_stream(gpu));
      const auto began = std::chrono::steady_clock::now();
      for (int call = 0; call < kCallsPerSample; ++call) variants[index]();
      synchronize(current_stream(gpu));
      const std::chrono::duration<double> time = std::chrono::steady_clock::now() - began;
      if (round >= 0) samples[index].push_back(time.count() / kCallsPerSample);
    }
  }
  std::vector<double> medians;
  for (std::vector<double>& times : samples) {
    std::ranges::sort(times);
    medians.push_back(times[rounds / 2]);
  }
  return medians;
}

void require_right(const char* name, const Tensor& got, const Tensor& expected) {
  if (got.to_vector<float>() != expected.to_vector<float>()) {
    internal::fail(ErrorCode::kDevice, "bench-gpu: %s gave wrong values", name);
  }
}

Tensor numbered(int64_t side) {
  Tensor matrix = Tensor::empty({side, side}, DType::kFloat32);
  float* values = matrix.data<float>();
  for (int64_t i = 0; i < matrix.numel(); ++i) values[i] = static_cast<float>(i % 1000003);
  return matrix;
}

// As for a move from rows to columns: a block of columns for each peer, all in one launch.
void time_packing(Device gpu, const Tensor& matrix, const char* name, int peers, int64_t skipped) {
  const int64_t side = matrix.shape()[0];
  const int64_t width = side / peers - 4 * skipped;
  const Tensor source = matrix.to(gpu);
  const Tensor packed = Tensor::empty({peers, side, width}, DType::kFloat32, gpu);
  const auto block_of = [&](const Tensor& whole, int peer) {
    return whole.slice({{0, side / peers * peer + skipped}, {side, width}});
  };
  const TimedFunction copy = [&] {
    internal::cuda::driver().copy(packed.region().data, source.region().data,
                                  packed.region().bytes(), current_stream(gpu));
  };
  const TimedFunction pack = [&] {
    internal::Assignments assignments;
    for (int peer = 0; peer < peers; ++peer) {
      assignments.assign(packed.select(0, peer).region(), block_of(source, peer).region());
    }
    assignments.finish();
  };
  const std::vector<double> times = time_in_turns(gpu, {copy, pack});
  for (int peer = 0; peer < peers; ++peer) {
    require_right(name, packed.select(0, peer), block_of(matrix, peer));
  }
  const double gigabytes = 2e-9 * static_cast<double>(packed.region().bytes());
  const double share = times[0] / times[1];
  absl::PrintF("%-28s %7.1f GB/s   copy %7.1f GB/s   share %.2f%s\n", name, gigabytes / times[1],
               gigabytes / times[0], share,
               skipped != 0 ? ""
                            : absl::StrFormat("   target %.2f %s", kPackingTarget,
                                              share >= kPackingTarget ? "met" : "MISSED"));
}

void time_calls(const DeviceMesh& mesh, const Tensor& matrix) {
  const ShardTensor rows = scatter_tensor(matrix, 0, mesh, {Shard(0)});
  const ShardTensor terms = rows.redistribute({Partial()});
  const ShardTensor field =
      with_halo(rows, {.width = {1, 1}, .boundary = {Periodic(), Periodic()}});
  const std::vector<std::pair<const char*, std::function<ShardTensor()>>> calls = {
      {"S0 to S1", [&] { return rows.redistribute({Shard(1)}); }},
      {"S0 to R", [&] { return rows.redistribute({Replicate()}); }},
      {"P to R", [&] { return terms.redistribute({Replicate()}); }},
      {"halo exchange", [&] { return exchange_halo(field), field; }}};
  for (const auto& [name, call] : calls) {
    const double seconds = time_in_turns(mesh.device(), {call})[0];
    require_right(name, call().full_tensor(), matrix);
    if (mesh.world().rank() == 0) absl::PrintF("%-28s %10.1f us\n", name, seconds * 1e6);
  }
}

void gpu_bench(World& world) {
  const int64_t side = absl::GetFlag(FLAGS_side);
  if (side < 64 || side > 65536 || side % 32 != 0 || absl::GetFlag(FLAGS_samples) < 1) {
    internal::fail_argument(
        "bench-gpu: got --side %d and --samples %d; use a multiple of 32 from 64 to 65536, and at "
        "least 1",
        side, absl::GetFlag(FLAGS_samples));
  }
  const DeviceMesh mesh(world, {-1}, {.backend = Backend::kNccl});
  const Tensor matrix = numbered(side);
  world.agree([&] {
    if (world.rank() != 0) return;
    absl::PrintF("%s; %s; %dx%d float32 on %d rank(s)\n",
                 internal::cuda::driver().describe(mesh.device()),
                 internal::cuda::driver().versions(), side, side, world.size());
    time_packing(mesh.device(), matrix, "packing for 2 peers", 2, 0);
    time_packing(mesh.device(), matrix, "packing for 8 peers", 8, 0);
    time_packing(mesh.device(), matrix, "packing for 8, misaligned", 8, 1);
  });
  time_calls(mesh, matrix);
}

}  // namespace

int gpu_bench_command(int argc, char** argv) {
  return examples::run_program(examples::WorldKind::kLaunched, argc, argv, kGpuUsage, gpu_bench);
}

}  // namespace shardtensor::tools
