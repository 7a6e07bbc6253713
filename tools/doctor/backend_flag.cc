#include "tools/doctor/backend_flag.h"

#include <absl/flags/flag.h>

ABSL_FLAG(
    std::string, backend, "",
    "gloo, mpi or nccl; by default doctor checks all that the job offers, and plan takes gloo");

namespace shardtensor::tools {

const char* backend_flag_file() { return __FILE__; }

}  // namespace shardtensor::tools
