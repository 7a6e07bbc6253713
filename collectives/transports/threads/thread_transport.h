#pragma once

#include <vector>

#include "shardtensor/collectives/bootstrap/bootstrap.h"

namespace shardtensor::internal {

/// Makes one `Bootstrap` for each rank of a job whose ranks are threads of this process. Their
/// transports copy each message through a queue, so only a build without Gloo uses them for data.
std::vector<Bootstrap> make_thread_job(int size);

}  // namespace shardtensor::internal
