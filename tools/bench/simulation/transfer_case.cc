#include <absl/strings/str_format.h>

#include <cmath>

#include "tools/bench/runner/case.h"
#include "tools/bench/simulation/transfer_by_hand.h"

namespace shardtensor::tools {
namespace {

void restrict_grid(const ShardTensor& coarse, const ShardTensor& fine) {
  stencil<double>(coarse, finer(fine), [](At<double> at) {
    const auto row = [&](int z, int y) { return at(z, y, -1) + 2 * at(z, y, 0) + at(z, y, 1); };
    const auto plane = [&](int z) { return row(z, -1) + 2 * row(z, 0) + row(z, 1); };
    return (plane(-1) + 2 * plane(0) + plane(1)) / 64;
  });
}

void prolong_grid(const ShardTensor& fine, const ShardTensor& coarse) {
  for_each_cell(fine, coarser(coarse), [](CellIndex<3> i, double& out, At<double> at) {
    // An even node reads the same coarse node twice.
    const auto row = [&](int64_t z, int64_t y) { return at(z, y, 0) + at(z, y, i[2] & 1); };
    const auto plane = [&](int64_t z) { return row(z, 0) + row(z, i[1] & 1); };
    out += (plane(0) + plane(i[0] & 1)) / 8;
  });
}

BenchCase transfer_case(int64_t side) {
  return {absl::StrFormat("restriction and prolongation, %dx%dx%d float64", side, side, side),
          [=](const DeviceMesh& mesh, int rounds) {
            const auto make = [&](int64_t nodes) {
              return with_halo(
                  from_function<double>(
                      ShardSpec(mesh, {nodes, nodes, nodes}, {Shard(0)}),
                      [](const Shape& i) { return (i[0] * 53 + i[1] * 31 + i[2] * 7) % 101; }),
                  {.width = {1, 1, 1}, .boundary = std::vector(3, Periodic())});
            };
            const ShardTensor residual = make(side);
            const ShardTensor solution = make(side);
            const ShardTensor coarse = make(side / 2);
            const PaddedGrid raw_residual(residual, 1);
            const PaddedGrid raw_solution(solution, 1);
            const PaddedGrid raw_coarse(coarse, 1);
            const auto agree = [&] { return raw_solution.matches(solution); };
            const auto ours = [&] {
              restrict_grid(coarse, residual);
              prolong_grid(solution, coarse);
            };
            const auto by_hand = [&] {
              restrict_by_hand(raw_coarse, raw_residual);
              prolong_by_hand(raw_solution, raw_coarse);
            };
            return run_benchmark({{kOurs, ours, agree}, {kPlainMpi, by_hand, agree}}, rounds,
                                 side < 128 ? 10 : 1);
          }};
}

const RegisteredCases kTransferCases({transfer_case(256), transfer_case(100)});

}  // namespace
}  // namespace shardtensor::tools
