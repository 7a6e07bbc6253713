#pragma once

namespace shardtensor::tools {

int inspect_command(int argc, char** argv);
int convert_command(int argc, char** argv);

}  // namespace shardtensor::tools
