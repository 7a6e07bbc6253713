#pragma once

#include <vector>

#include "shardtensor/collectives/bootstrap/bootstrap.h"

namespace shardtensor::internal {

/// Makes one `Bootstrap` for each rank of a job whose ranks are threads of this process. Their
/// control transport copies messages through queues, which suits metadata only.
std::vector<Bootstrap> make_thread_job(int size);

}  // namespace shardtensor::internal
