#pragma once

#include <absl/flags/declare.h>

#include <string>

ABSL_DECLARE_FLAG(std::string, backend);

namespace shardtensor::tools {

/// Returns the file that defines --backend, which `doctor` and `plan` share.
const char* backend_flag_file();

}  // namespace shardtensor::tools
