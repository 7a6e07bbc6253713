#include "shardtensor/base/util/fork.h"

#include <pthread.h>

namespace shardtensor::internal {

int fork_depth() {
  // The counter needs no lock, since a child has only one thread when its handlers run.
  static int depth = 0;
  [[maybe_unused]] static const int kRegistered = pthread_atfork(nullptr, nullptr, [] { ++depth; });
  return depth;
}

}  // namespace shardtensor::internal
