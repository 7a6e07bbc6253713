#include "shardtensor/collectives/algorithms/schedule.h"

namespace shardtensor::internal {

CommPlan& Schedule::add_round(const char* purpose, int most_peers, ReduceOp op) {
  rounds.push_back({purpose, {.op = op, .most_peers = most_peers}});
  return rounds.back().plan;
}

void Schedule::add_or_idle(bool takes_part, absl::FunctionRef<void(Schedule&)> add) {
  if (takes_part) return add(*this);
  Schedule other(arrays_);
  add(other);
  for (const Round& round : other.rounds)
    rounds.push_back({.purpose = round.purpose, .plan = {}, .runs_on = round.runs_on});
}

ArrayCells Schedule::add_scratch(const ArrayCells& cells) {
  constexpr int64_t kAlignment = 64;
  scratch_.push_back({array_of(cells), cells.box, scratch_bytes_});
  scratch_bytes_ += round_up(bytes_of(cells), kAlignment);
  return {static_cast<int>(arrays_.size() + scratch_.size() - 1), cells.box};
}

const Schedule::Scratch* Schedule::scratch_of(const ArrayCells& cells) const {
  return cells.array < std::ssize(arrays_) ? nullptr : &scratch_[cells.array - arrays_.size()];
}

int Schedule::array_of(const ArrayCells& cells) const {
  const Scratch* scratch = scratch_of(cells);
  return scratch != nullptr ? scratch->like : cells.array;
}

}  // namespace shardtensor::internal
