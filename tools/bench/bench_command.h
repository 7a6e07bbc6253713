#pragma once

namespace shardtensor::tools {

/// `shardtensor bench`. Returns the exit status, which a missed target does not change.
int bench_command(int argc, char** argv);

}  // namespace shardtensor::tools
