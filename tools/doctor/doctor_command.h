#pragma once

namespace shardtensor::tools {

/// Runs `shardtensor doctor`, and returns the exit status.
int doctor_command(int argc, char** argv);

}  // namespace shardtensor::tools
