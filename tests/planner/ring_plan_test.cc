#include "shardtensor/planner/routes/ring_plan.h"

#include <algorithm>

#include "tests/support/catch.h"

namespace shardtensor::internal {
namespace {

TEST_CASE("a causal ring computes each visible score once, and every rank about as many") {
  for (const int ranks : {2, 3, 4, 5, 8}) {
    for (const int64_t diagonal : {0, 1, -2}) {
      CAPTURE(ranks, diagonal);
      const int64_t tokens = 24 * ranks;
      const Layout layout("test", MeshTopology(Shape{ranks}), {tokens, 1}, {Shard(0)});
      const RingRoute route(layout, layout, diagonal, /*may_balance=*/true);
      std::vector<int> times(tokens * tokens);
      std::vector<int64_t> scores(ranks);
      for (int rank = 0; rank < ranks; ++rank) {
        const auto compute = [&](Range queries, Range keys) {
          for (int64_t i = queries.begin; i < queries.end; ++i) {
            for (int64_t j = keys.begin; j < std::min(keys.end, i + diagonal + 1); ++j) {
              ++times[i * tokens + j];
              ++scores[rank];
            }
          }
        };
        const Coordinate place = {rank};
        const auto arriving = [&](RingSide side, int64_t step, const Box& chunk) {
          return range_of(route.plan_turn(side, place, step, chunk, 1).incoming, 0);
        };
        const Range own = range_of(layout.box_at(place), 0);
        compute(own, own);
        for (const Box& chunk : {Box{{0}, {7}}, Box{{7}, {17}}}) {
          for (int64_t step = 1; step <= route.steps(RingSide::kKeys); ++step)
            compute(own, arriving(RingSide::kKeys, step, chunk));
          for (int64_t step = 1; step <= route.steps(RingSide::kQueries); ++step)
            compute(arriving(RingSide::kQueries, step, chunk),
                    route.keys_for_visitors(place, step));
        }
      }
      std::vector<int> visible(times.size());
      for (int64_t at = 0; at < tokens * tokens; ++at)
        visible[at] = at % tokens <= at / tokens + diagonal ? 1 : 0;
      CHECK(times == visible);
      CHECK(10 * std::ranges::max(scores) <= 11 * std::ranges::min(scores));
    }
  }
}

}  // namespace
}  // namespace shardtensor::internal
