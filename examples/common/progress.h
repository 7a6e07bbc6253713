#pragma once

#include <chrono>
#include <cstdint>

#include "shardtensor/collectives/world.h"

namespace examples {

/// A progress bar on rank 0's standard error, if that ends on a terminal.
class Progress {
 public:
  Progress(const shardtensor::World& world, int64_t total);

  void update(int64_t done);

 private:
  int64_t total_;
  bool is_shown_;
  std::chrono::steady_clock::time_point next_draw_;
};

}  // namespace examples
