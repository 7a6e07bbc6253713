#pragma once

namespace shardtensor::tools {

/// Runs `shardtensor bench`, and returns the exit status, which a missed target does not change.
int bench_command(int argc, char** argv);

}  // namespace shardtensor::tools
