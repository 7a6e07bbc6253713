// Deposits particles on a periodic grid, and interpolates the grid to them.

#include <absl/strings/str_format.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <list>

#include "tools/bench/runner/case.h"
#include "tools/bench/simulation/particles_by_hand.h"

namespace shardtensor::tools {
namespace {

using Method = ParticlesByHand::Method;

enum class Order : uint8_t { kOnOwners, kByCell, kUnsorted };

struct ParticleProblem {
  int64_t side;
  int64_t count;
  Order order;
};

ShardTensor sorted_by_cell(const ShardTensor& positions, int64_t side) {
  using Position = std::array<double, 3>;
  auto* first = reinterpret_cast<Position*>(positions.local().data<double>());
  const auto cell_of = [scale = static_cast<double>(side)](const Position& x) {
    return std::array{static_cast<int>(x[0] * scale), static_cast<int>(x[1] * scale),
                      static_cast<int>(x[2] * scale)};
  };
  std::ranges::sort(first, first + positions.local().shape()[0], {}, cell_of);
  return positions;
}

Times time_particles(const DeviceMesh& mesh, int rounds, ParticleProblem problem, bool deposits) {
  const int64_t side = problem.side - problem.side % mesh.world().size();
  const ShardSpec spec(mesh, {side, side, side}, {Shard(0)});
  const GridGeometry geometry = {.spacing = {1.0 / static_cast<double>(side)}, .periodic = {true}};
  ShardTensor positions = uniform(ShardSpec(mesh, {problem.count, 3}, {Shard(0)}));
  if (problem.order != Order::kUnsorted)
    positions = migrate({positions}, owner_ranks(spec, positions, geometry))[0];
  if (problem.order == Order::kByCell) positions = sorted_by_cell(positions, side);
  const ShardTensor weights = select(positions, 1, 1) + 1;
  const ShardTensor field = normal(spec);

  ShardTensor ours;
  std::vector<Variant> variants = {{kOurs,
                                    [&] {
                                      ours = deposits ? deposit(spec, positions, weights, geometry)
                                                      : interpolate_at(field, positions, geometry);
                                    },
                                    [&] { return ours.defined(); }}};
  std::list<std::pair<ParticlesByHand, Tensor>> peers;
  const auto add_peer = [&](const char* name, Method method) {
    auto* peer = &peers.emplace_back(ParticlesByHand(mesh.world(), side, method, positions.local()),
                                     Tensor());
    peer->first.slab().copy_from(field.local());
    const auto run = [&, peer] {
      peer->second = deposits ? peer->first.deposit(weights.local()) : peer->first.interpolate();
    };
    const auto matches_ours = [&, peer] {
      return std::ranges::equal(ours.local().to_vector<double>(), peer->second.to_vector<double>(),
                                [](double a, double b) { return std::abs(a - b) < 1e-10; });
    };
    variants.push_back({name, run, matches_ours});
  };
  if (problem.order == Order::kUnsorted) {
    add_peer("routing by hand", Method::kRoute);
    add_peer("whole grids by hand", Method::kWholeGrid);
  } else {
    add_peer(kPlainLoop, Method::kNone);
  }
  return run_benchmark(variants, rounds, 2);
}

std::vector<BenchCase> particle_cases() {
  constexpr std::array kOrderNames = {"", ", by cell", ", unsorted"};
  std::vector<BenchCase> cases;
  for (const ParticleProblem problem : {ParticleProblem{128, 1000000, Order::kOnOwners},
                                        {60, 1000000, Order::kOnOwners},
                                        {200, 300000, Order::kOnOwners},
                                        {100, 1000000, Order::kByCell},
                                        {128, 1000000, Order::kUnsorted}}) {
    for (const bool deposits : {true, false}) {
      cases.push_back({absl::StrFormat("%s %d particles, %d^3%s",
                                       deposits ? "deposit" : "interpolate", problem.count,
                                       problem.side, kOrderNames[static_cast<int>(problem.order)]),
                       [=](const DeviceMesh& mesh, int rounds) {
                         return time_particles(mesh, rounds, problem, deposits);
                       }});
    }
  }
  return cases;
}

const RegisteredCases kParticleCases(particle_cases());

}  // namespace
}  // namespace shardtensor::tools
