#pragma once

namespace shardtensor::tools {

/// Runs `shardtensor plan`, and returns the exit status.
int plan_command(int argc, char** argv);

}  // namespace shardtensor::tools
