#include "shardtensor/base/strided/assignments.h"

#include <algorithm>

#include "shardtensor/base/strided/combine.h"
#include "shardtensor/base/strided/copy.h"

namespace shardtensor::internal {

void Assignments::assign(const Region& to, const Region& from, std::optional<ReduceOp> op) {
  if (to.device.is_cpu()) return op ? combine(*op, to, from) : copy(to, from);
  op ? combining_.next_for(to).combine(*op, to, from) : overwriting_.first().copy(to, from);
}

void Assignments::fill(const Region& to, const Scalar& value) {
  to.device.is_cpu() ? internal::fill(to, value) : overwriting_.next_for(to).fill(to, value);
}

void Assignments::finish() {
  overwriting_.run();
  combining_.run();
}

cuda::TaskList& Assignments::LaunchSequence::first() {
  if (launches_.empty()) launches_.emplace_back();
  return launches_.front().task_list;
}

cuda::TaskList& Assignments::LaunchSequence::next_for(const Region& target) {
  const auto overlaps = [&](const Region& earlier) { return may_overlap(earlier, target); };
  size_t next = launches_.size();
  while (next > 0 && std::ranges::none_of(launches_[next - 1].targets, overlaps)) --next;
  if (next == launches_.size()) launches_.emplace_back();
  launches_[next].targets.push_back(target);
  return launches_[next].task_list;
}

void Assignments::LaunchSequence::run() {
  for (const PendingLaunch& launch : launches_) launch.task_list.run();
  launches_.clear();
}

}  // namespace shardtensor::internal
