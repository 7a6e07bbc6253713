// Times `load` of a float32 array by rows, and prints JSON for files.py.

#include <absl/strings/str_format.h>
#include <fcntl.h>
#include <mpi.h>
#include <sys/resource.h>
#include <unistd.h>

#include <cstring>
#include <filesystem>

#include "examples/common/program.h"
#include "shardtensor/io.h"
#include "tools/bench/run_benchmark.h"

namespace shardtensor::tools {
namespace {

constexpr int kRounds = 7;

// This baseline reads into memory that it keeps, which is of the same kind as ours.
Variant plain_read(const std::string& path, const ShardTensor& loaded) {
  const Tensor part = Tensor::empty(loaded.local().shape(), loaded.dtype());
  const int64_t row = loaded.shape().numel() / loaded.shape()[0] * item_size(loaded.dtype());
  const int64_t start = static_cast<int64_t>(std::filesystem::file_size(path)) -
                        (loaded.shape()[0] - loaded.local_box().offset[0]) * row;
  const int64_t bytes = part.shape()[0] * row;
  const auto run = [=] {
    const int file = open(path.c_str(), O_RDONLY);
    for (int64_t done = 0, got = 1; done < bytes && got > 0; done += got)
      got = pread(file, static_cast<char*>(part.raw_data()) + done, bytes - done, start + done);
    close(file);
  };
  return {"plain read", run, [=, &loaded] {
            return std::memcmp(part.raw_data(), loaded.local().raw_data(), bytes) == 0;
          }};
}

void time_reading(const World& world, const std::string& path) {
  const DeviceMesh mesh(world, {-1});
  ShardTensor loaded;
  const auto run = [&] {
    loaded = {};
    loaded = load(path, mesh, {Shard(0)});
  };
  run();
  rusage usage = {};
  getrusage(RUSAGE_SELF, &usage);
  int64_t beyond_shard = usage.ru_maxrss * 1024 - loaded.local().storage_bytes();
  MPI_Allreduce(MPI_IN_PLACE, &beyond_shard, 1, MPI_INT64_T, MPI_MAX, MPI_COMM_WORLD);

  // This variant needs no check here, because files.py checks the sum.
  std::vector<Variant> variants = {{kOurs, run, [] { return true; }}};
  if (path.ends_with(".npy")) variants.push_back(plain_read(path, loaded));
  std::string times;
  for (const auto& [name, seconds] : run_benchmark(variants, kRounds, 1))
    absl::StrAppendFormat(&times, R"("%s": %g, )", name, seconds);
  const auto total = sum(loaded).item<double>();
  if (world.rank() == 0)
    absl::PrintF("{%s\"beyond shard\": %d, \"sum\": %.9g}\n", times, beyond_shard, total);
}

}  // namespace
}  // namespace shardtensor::tools

int main(int argc, char** argv) {
  namespace tools = shardtensor::tools;
  std::vector<std::string> paths;
  return examples::run_program(
      examples::WorldKind::kLaunched, argc, argv, "usage: mpirun read_bench PATH",
      [&](shardtensor::World& world) { tools::time_reading(world, paths.at(0)); }, {}, &paths);
}
