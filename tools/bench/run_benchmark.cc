#include "tools/bench/run_benchmark.h"

#include <mpi.h>

#include <algorithm>
#include <numeric>
#include <random>
#include <stdexcept>

namespace shardtensor::tools {
namespace {

constexpr int kWarmUpRounds = 2;

double sample(const Variant& variant, int calls) {
  MPI_Barrier(MPI_COMM_WORLD);
  const double start = MPI_Wtime();
  for (int call = 0; call < calls; ++call) variant.run();
  double seconds = (MPI_Wtime() - start) / calls;
  MPI_Allreduce(MPI_IN_PLACE, &seconds, 1, MPI_DOUBLE, MPI_MAX, MPI_COMM_WORLD);
  return seconds;
}

}  // namespace

Times run_benchmark(const std::vector<Variant>& variants, int rounds, int calls) {
  std::vector<std::vector<double>> samples(variants.size());
  std::vector<size_t> order(variants.size());
  std::iota(order.begin(), order.end(), 0);
  // The order is shuffled so that no variant always finds the caches as the same other variant left
  // them. All ranks shuffle alike.
  std::mt19937 random(1);
  for (int round = -kWarmUpRounds; round < rounds; ++round) {
    std::ranges::shuffle(order, random);
    for (const size_t index : order) {
      const double seconds = sample(variants[index], calls);
      if (round >= 0) samples[index].push_back(seconds);
    }
  }

  Times times;
  for (size_t index = 0; index < variants.size(); ++index) {
    int is_right = variants[index].check() ? 1 : 0;
    MPI_Allreduce(MPI_IN_PLACE, &is_right, 1, MPI_INT, MPI_MIN, MPI_COMM_WORLD);
    if (is_right == 0) throw std::runtime_error("bench: " + variants[index].name + " is wrong");
    std::ranges::sort(samples[index]);
    times[variants[index].name] = samples[index][rounds / 2];
  }
  return times;
}

}  // namespace shardtensor::tools
