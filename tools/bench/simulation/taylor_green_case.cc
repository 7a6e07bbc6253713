// Times the step of examples/taylor_green.

#include <algorithm>
#include <cmath>

#include "examples/taylor_green/flow.h"
#include "tools/bench/runner/case.h"
#include "tools/bench/simulation/taylor_green_by_hand.h"

namespace shardtensor::tools {
namespace {

// A large grid takes at most `most_rounds` samples, since each of its steps is long.
BenchCase taylor_green_case(int64_t side, int most_rounds = INT32_MAX) {
  const auto time = [=](const DeviceMesh& mesh, int rounds) {
    constexpr double kViscosity = 0.005;
    constexpr double kDt = 0.02;
    taylor_green::Flow ours(ShardSpec(mesh, {side, side, side}, {Shard(0)}), kViscosity);
    TaylorGreenByHand by_hand(side, kViscosity);
    const auto agree = [&] { return std::abs(ours.energy() - by_hand.energy()) < 1e-13; };
    return run_benchmark({{kOurs, [&] { ours.advance(kDt); }, agree},
                          {kFftwMpi, [&] { by_hand.advance(kDt); }, agree}},
                         std::min(rounds, most_rounds), 1);
  };
  return {"taylor_green " + std::to_string(side) + "^3", time};
}

const RegisteredCases kTaylorGreenCases({taylor_green_case(48), taylor_green_case(64),
                                         taylor_green_case(96, 3), taylor_green_case(128, 3)});

}  // namespace
}  // namespace shardtensor::tools
