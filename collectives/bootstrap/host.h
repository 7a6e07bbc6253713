#pragma once

#include <sched.h>

#include <string>

namespace shardtensor::internal {

std::string host_name();

/// Those that this thread may run on.
cpu_set_t allowed_cores();

/// A text that two processes share just if they can reach each other over loopback.
std::string host_identity();

}  // namespace shardtensor::internal
