#pragma once

namespace shardtensor::tools {

/// Runs `shardtensor bench-gpu`, and returns the exit status.
int gpu_bench_command(int argc, char** argv);

}  // namespace shardtensor::tools
