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

cuda::Launch& Assignments::Waves::first() {
  if (waves_.empty()) waves_.emplace_back();
  return waves_.front().launch;
}

cuda::Launch& Assignments::Waves::next_for(const Region& target) {
  const auto overlaps = [&](const Region& earlier) { return may_overlap(earlier, target); };
  size_t next = waves_.size();
  while (next > 0 && std::ranges::none_of(waves_[next - 1].targets, overlaps)) --next;
  if (next == waves_.size()) waves_.emplace_back();
  waves_[next].targets.push_back(target);
  return waves_[next].launch;
}

void Assignments::Waves::run() {
  for (const Wave& wave : waves_) wave.launch.run();
  waves_.clear();
}

}  // namespace shardtensor::internal
