#pragma once

#include <cstdint>

namespace shardtensor {

/// Tensor data that one rank has exchanged with others. Headers, shapes and copies within the rank
/// do not count.
struct Traffic {
  int64_t bytes_sent = 0;
  int64_t bytes_received = 0;
};

}  // namespace shardtensor
