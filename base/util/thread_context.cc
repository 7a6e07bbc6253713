#include "shardtensor/base/util/thread_context.h"

namespace shardtensor::internal {

constinit thread_local ThreadContext thread_context;

}  // namespace shardtensor::internal
