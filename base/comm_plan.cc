#include "shardtensor/base/comm_plan.h"

#include <utility>

namespace shardtensor::internal {

Region region_of(const Region& array, const ArrayCells& cells) {
  Region region = array.subregion(cells.box);
  for (int dim = 0; dim < cells.steps.size(); ++dim) region.strides[dim] *= cells.steps[dim];
  return region;
}

CommPlan CommPlan::reversed() const {
  CommPlan adjoint = *this;
  std::swap(adjoint.sends, adjoint.receives);
  if (pattern == Pattern::kAllGather) adjoint.pattern = Pattern::kReduceScatter;
  if (pattern == Pattern::kReduceScatter) adjoint.pattern = Pattern::kAllGather;
  const bool adds = pattern == Pattern::kSparse && !is_one_to_one;
  for (Message& send : adjoint.sends) send.combines = false;
  for (Message& receive : adjoint.receives) receive.combines = adds;
  for (LocalCopy& copy : adjoint.copies) copy = {copy.to, copy.from, adds};
  return adjoint;
}

CommPlan plan_all_reduce(Participants participants, ReduceOp op, const ArrayCells& from,
                         const ArrayCells& to) {
  const int rank = participants.own_rank();
  return {.sends = {{rank, from}},
          .receives = {{rank, to}},
          .pattern = Pattern::kAllReduce,
          .op = op,
          .participants = std::move(participants)};
}

CommPlan plan_flat_all_gather(Participants participants, std::span<const int64_t> lengths) {
  CommPlan plan = {.pattern = Pattern::kAllGather, .participants = std::move(participants)};
  const Participants& all = plan.participants;
  plan.sends.push_back({all.own_rank(), {0, whole({lengths[all.index]})}});
  plan.receives.reserve(lengths.size());
  int64_t start = 0;
  for (int position = 0; position < all.size(); start += lengths[position++])
    plan.receives.push_back({all.rank_at(position), {1, {{start}, {lengths[position]}}}});
  return plan;
}

}  // namespace shardtensor::internal
