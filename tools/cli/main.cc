#include <exception>
#include <iostream>
#include <string_view>

#include "shardtensor/base/version.h"
#include "tools/bench/bench_command.h"
#include "tools/bench/gpu_bench_command.h"
#include "tools/cli/file_commands.h"
#include "tools/cli/plan_command.h"
#include "tools/doctor/doctor_command.h"

namespace {

constexpr std::string_view kUsage = R"(usage: shardtensor COMMAND [OPTIONS]

  doctor     Describe a job's hosts, and check and time its backends, under mpirun.
  plan       Show what a redistribution would move. Needs no MPI.
  inspect    List what a Zarr, NetCDF, HDF5, safetensors or NumPy file holds.
  convert    Copy such a file to Zarr or .npy, alone or under mpirun.
  bench      Time shardtensor beside hand-written MPI and Gloo, under mpirun.
  bench-gpu  Time the CUDA kernels and the NCCL backend.

Each command takes --help. --version prints the release.
)";

}  // namespace

int main(int argc, char** argv) try {
  const std::string_view command = argc > 1 ? argv[1] : "";
  if (command == "doctor") return shardtensor::tools::doctor_command(argc - 1, argv + 1);
  if (command == "--version") {
    std::cout << "shardtensor " << shardtensor::version() << '\n';
    return 0;
  }
  if (command == "plan") return shardtensor::tools::plan_command(argc - 1, argv + 1);
  if (command == "inspect") return shardtensor::tools::inspect_command(argc - 1, argv + 1);
  if (command == "convert") return shardtensor::tools::convert_command(argc - 1, argv + 1);
  if (command == "bench-gpu") return shardtensor::tools::gpu_bench_command(argc - 1, argv + 1);
  if (command == "bench") return shardtensor::tools::bench_command(argc - 1, argv + 1);
  if (command == "--help" || command == "-h" || command == "help") {
    std::cout << kUsage;
    return 0;
  }
  if (!command.empty()) std::cerr << "error: unknown command \"" << command << "\"\n";
  std::cerr << kUsage;
  return 1;
} catch (const std::exception& error) {
  std::cerr << "error: " << error.what() << '\n';
  return 1;
}
