#include <shardtensor/shardtensor.h>

#include <algorithm>
#include <numeric>
#include <random>

#include "tools/bench/runner/case.h"
#include "tools/bench/simulation/ghosts_by_hand.h"

namespace shardtensor::tools {
namespace {

constexpr int kOwnedRows = 131072;

// Each rank wants `count` random rows of the next one, in ascending order.
struct GhostProblem {
  GhostProblem(const DeviceMesh& mesh, int count, int width) {
    const int rank = mesh.world().rank();
    std::vector<int> all(kOwnedRows);
    std::iota(all.begin(), all.end(), 0);
    std::ranges::sample(all, std::back_inserter(wanted), count, std::mt19937(rank));
    std::vector<int64_t> global(wanted.begin(), wanted.end());
    for (int64_t& row : global) row += int64_t{kOwnedRows} * ((rank + 1) % mesh.size());
    Shape shape = {int64_t{kOwnedRows} * mesh.size()};
    if (width > 1) shape.push_back(width);
    x = arange(ShardSpec(mesh, shape, {Shard(0)}), {.dtype = DType::kFloat64});
    plan = IndexPlan::from_local(x.spec(), from_vector(global, {count}));
  }

  std::vector<int> wanted;
  ShardTensor x;
  IndexPlan plan;
};

int ghost_calls(int count, int width) { return 2000000 / (count * width + 2000); }

Times time_ghost_gather(int count, int width, const DeviceMesh& mesh, int rounds) {
  const GhostProblem problem(mesh, count, width);
  GhostsByHand by_hand(problem.wanted, width);
  const Tensor owned = problem.x.local().clone();
  const double* owned_data = owned.data<double>();
  std::vector<double> expected(int64_t{count} * width);
  ShardTensor ghosts;
  const auto agree = [&] { return ghosts.local().to_vector<double>() == expected; };
  return run_benchmark({{kOurs, [&] { ghosts = problem.plan.gather(problem.x); }, agree},
                        {kPlainMpi, [&] { by_hand.gather(owned_data, expected.data()); }, agree}},
                       rounds, ghost_calls(count, width));
}

Times time_ghost_scatter(int count, int width, const DeviceMesh& mesh, int rounds) {
  const GhostProblem problem(mesh, count, width);
  GhostsByHand by_hand(problem.wanted, width);
  const ShardTensor ghosts = problem.plan.gather(problem.x);
  const std::vector<double> own_ghosts = ghosts.local().to_vector<double>();
  const Tensor expected = problem.x.local().clone();
  auto* expected_data = expected.data<double>();
  const auto agree = [&] {
    return problem.x.local().to_vector<double>() == expected.to_vector<double>();
  };
  return run_benchmark(
      {{kOurs, [&] { problem.plan.scatter_add(ghosts, problem.x); }, agree},
       {kPlainMpi, [&] { by_hand.scatter_add(own_ghosts.data(), expected_data); }, agree}},
      rounds, ghost_calls(count, width));
}

const RegisteredCases kGhostCases({
    {"ghosts, gathering 8192", std::bind_front(time_ghost_gather, 8192, 1)},
    {"ghosts, gathering 300", std::bind_front(time_ghost_gather, 300, 1)},
    {"ghosts, gathering 2500 rows of 3", std::bind_front(time_ghost_gather, 2500, 3)},
    {"ghosts, gathering 50000 rows of 3", std::bind_front(time_ghost_gather, 50000, 3)},
    {"ghosts, adding back 8192", std::bind_front(time_ghost_scatter, 8192, 1)},
});

}  // namespace
}  // namespace shardtensor::tools
