#include "shardtensor/collectives/executor/bound_plan.h"

#include <algorithm>
#include <type_traits>

namespace shardtensor::internal {

BoundPlan::BoundPlan(std::span<const CommPlan> stages, const Network& network, Arrays arrays)
    : is_local_(stages.size() == 1 && stages[0].is_local) {
  for (const CommPlan& stage : stages) add_rounds(select_algorithm(stage, network, arrays));
}

// Each list of regions gets its final size first, since `addresses_` points into it. Moving a round
// leaves its regions where they are.
void BoundPlan::add_rounds(const Schedule& schedule) {
  static_assert(std::is_nothrow_move_constructible_v<BoundRound>);
  scratch_bytes_ = std::max(scratch_bytes_, schedule.scratch_bytes());
  for (const auto& [purpose, step, native, runs_on] : schedule.rounds) {
    BoundRound& round =
        rounds_.emplace_back(BoundRound{{}, {.most_peers = step.most_peers}, native, runs_on});
    const auto combine_if = [op = step.op](bool combines) {
      return combines ? std::optional(op) : std::nullopt;
    };
    const auto bind_all = [&](const std::vector<Message>& messages,
                              std::vector<Transfer>& transfers) {
      transfers.reserve(messages.size());
      for (const Message& message : messages) {
        transfers.push_back({.peer = message.peer, .combine = combine_if(message.combines)});
        bind(schedule, message.cells, transfers.back().region);
      }
    };
    bind_all(step.sends, round.ops.sends);
    bind_all(step.receives, round.ops.receives);
    round.copies.reserve(step.copies.size());
    for (const LocalCopy& copy : step.copies) {
      round.copies.push_back({{}, {}, combine_if(copy.combines)});
      bind(schedule, copy.from, round.copies.back().from);
      bind(schedule, copy.to, round.copies.back().to);
    }
  }
}

void BoundPlan::bind(const Schedule& schedule, const ArrayCells& cells, Region& region) {
  const Region& array = schedule.arrays()[schedule.array_of(cells)];
  const Schedule::Scratch* scratch = schedule.scratch_of(cells);
  if (scratch == nullptr) {
    region = region_of(array, cells);
    return addresses_.push_back({&region, cells.array, region.data - array.data});
  }
  region = compact_region(nullptr, array.dtype, scratch->box.shape, array.device);
  region.shape = cells.box.shape;
  const Shape start = relative_to(cells.box, scratch->box.offset).offset;
  addresses_.push_back(
      {&region, kScratch, cells.box.empty() ? 0 : scratch->offset + dot(start, region.strides)});
}

void BoundPlan::aim_at(Arrays arrays, const Storage* scratch) {
  std::byte* scratch_data = scratch != nullptr ? scratch->data() : nullptr;
  for (const auto& [region, array, offset] : addresses_) {
    region->data = (array == kScratch ? scratch_data : arrays[array].data) + offset;
    region->storage = array == kScratch ? scratch : arrays[array].storage;
  }
}

}  // namespace shardtensor::internal
