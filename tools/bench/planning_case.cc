#include <algorithm>
#include <array>
#include <chrono>
#include <stdexcept>

#include "shardtensor/planner/routes/halo_plan.h"
#include "tools/bench/cases.h"

namespace shardtensor::tools {

double time_halo_planning() {
  const HaloOptions options = {.width = {2, 2, 2},
                               .boundary = {Periodic(), Periodic(), Periodic()}};
  double slowest = 0;
  for (const Shape& grid : {Shape{65536, 1, 1}, Shape{256, 256, 1}, Shape{64, 32, 32}}) {
    const internal::Layout layout("bench", internal::MeshTopology(grid), {1 << 20, 4096, 4096},
                                  {Shard(0), Shard(1), Shard(2)});
    for (const int rank : {0, 30000, 65535}) {
      std::array<double, 21> samples = {};
      for (double& seconds : samples) {
        const auto start = std::chrono::steady_clock::now();
        const internal::HaloPlan plan =
            internal::plan_halo(layout, options, layout.topology().coordinate_at(rank));
        seconds = std::chrono::duration<double>(std::chrono::steady_clock::now() - start).count();
        if (plan.exchange.receives.size() + plan.exchange.copies.size() != 26) {
          throw std::runtime_error("bench: a 3-D halo has 26 ghost boxes, and the plan has not");
        }
      }
      std::ranges::sort(samples);
      slowest = std::max(slowest, samples[samples.size() / 2]);
    }
  }
  return slowest;
}

}  // namespace shardtensor::tools
