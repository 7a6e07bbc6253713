#include <absl/strings/str_format.h>

#include <cmath>
#include <utility>

#include "tools/bench/runner/case.h"
#include "tools/bench/simulation/fluid_by_hand.h"

namespace shardtensor::tools {
namespace {

void lattice_step(const ShardTensor& next, const ShardTensor& f) {
  for_each_cell(next, f,
                [](Components<double, kLatticeSpeeds>& cell, At<double, kLatticeSpeeds> at) {
                  SHARDTENSOR_UNROLL
                  for (int q = 0; q < kLatticeSpeeds; ++q)
                    cell[q] = at[q](-kLattice[q][0], -kLattice[q][1], -kLattice[q][2]);
                  collide(cell);
                });
}

void euler_step(const ShardTensor& next, const ShardTensor& gas) {
  for_each_cell(next, gas,
                [](Components<double, kEulerVariables>& cell, At<double, kEulerVariables> at) {
                  advance_gas(cell, [&](int c, int z, int y, int x) { return at[c](z, y, x); });
                });
}

struct Fluid {
  const char* name;
  // Each component starts as a small wave about one of these values.
  std::vector<double> means;
  void (*step)(const ShardTensor& next, const ShardTensor& now);
  void (*step_by_hand)(const PaddedGrid& next, const PaddedGrid& now);
};

BenchCase fluid_case(const Fluid& fluid, int64_t side) {
  return {absl::StrFormat("%s step, %dx%dx%d float64", fluid.name, side, side, side),
          [=](const DeviceMesh& mesh, int rounds) {
            const auto components = static_cast<int>(fluid.means.size());
            const auto start = [&](const Shape& i) {
              return fluid.means[i[0]] *
                     (1 + 0.01 * std::sin(0.1 *
                                          static_cast<double>(i[0] + i[1] + 2 * i[2] + 3 * i[3])));
            };
            ShardTensor now =
                with_halo(from_function<double>(
                              ShardSpec(mesh, {components, side, side, side}, {Shard(1)}), start),
                          {.width = {0, 1, 1, 1}, .boundary = std::vector(4, Periodic())});
            ShardTensor next = empty_like(now);
            PaddedGrid raw_now(now, components);
            PaddedGrid raw_next(now, components);
            const auto agree = [&] { return raw_now.matches(now); };
            const auto ours = [&] {
              fluid.step(next, now);
              std::swap(next, now);
            };
            const auto by_hand = [&] {
              fluid.step_by_hand(raw_next, raw_now);
              std::swap(raw_next, raw_now);
            };
            return run_benchmark({{kOurs, ours, agree}, {kPlainMpi, by_hand, agree}}, rounds,
                                 side < 64 ? 10 : 1);
          }};
}

const Fluid kLatticeFluid = {"D3Q19", std::vector(kLatticeSpeeds, 1.0 / kLatticeSpeeds),
                             lattice_step, lattice_step_by_hand};
const Fluid kGas = {"Euler", {1, 0.1, 0.2, 0.3, 2.5}, euler_step, euler_step_by_hand};
const RegisteredCases kFluidCases({fluid_case(kLatticeFluid, 96), fluid_case(kLatticeFluid, 38),
                                   fluid_case(kGas, 96), fluid_case(kGas, 38)});

}  // namespace
}  // namespace shardtensor::tools
