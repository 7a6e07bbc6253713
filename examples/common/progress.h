#pragma once

#include <chrono>
#include <cstdint>

#include "shardtensor/collectives/world.h"

namespace examples {

/// A progress bar on rank 0's standard error. It is drawn only if that output goes to a terminal.
class Progress {
 public:
  /// No bar is drawn for work that ends within `delay`.
  Progress(const shardtensor::World& world, int64_t total, std::chrono::milliseconds delay = {});

  void update(int64_t done);

 private:
  int64_t total_;
  bool is_shown_;
  bool has_drawn_ = false;
  std::chrono::steady_clock::time_point next_draw_;
};

}  // namespace examples
