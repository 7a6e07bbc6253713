#pragma once

namespace shardtensor::tools {

/// `shardtensor plan`. Returns the exit status.
int plan_command(int argc, char** argv);

}  // namespace shardtensor::tools
