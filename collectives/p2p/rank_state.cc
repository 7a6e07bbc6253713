#include "shardtensor/collectives/p2p/rank_state.h"

#include <atomic>
#include <utility>

namespace shardtensor::internal {
namespace {

std::atomic<int> worlds_missing_a_rank = 0;

}  // namespace

void RankState::set_missing_a_rank(bool is_missing) {
  if (std::exchange(is_missing_a_rank_, is_missing) != is_missing)
    worlds_missing_a_rank += is_missing ? 1 : -1;
}

bool RankState::has_lost_a_rank() { return worlds_missing_a_rank > 0; }

}  // namespace shardtensor::internal
