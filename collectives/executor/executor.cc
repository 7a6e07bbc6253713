#include "shardtensor/collectives/executor/executor.h"

#include <algorithm>

#include "shardtensor/base/memory/deferred_work.h"
#include "shardtensor/base/strided/assignments.h"
#include "shardtensor/base/util/fail.h"

namespace shardtensor::internal {
namespace {

template <typename Run>
void explaining_mismatch(const ProcessGroup& group, const Describe& describe, Run run) {
  try {
    run();
  } catch (const Error& error) {
    if (error.code() != ErrorCode::kMismatch || !describe) throw;
    fail(error.code(), "%s (in this call, rank %d has %s)", error.what(), group.rank(),
         (*describe)());
  }
}

std::shared_ptr<Storage> allocate_scratch(int64_t bytes, Device device) {
  return bytes > 0 ? std::make_shared<Storage>(bytes, device) : nullptr;
}

void make_copies(const std::vector<BoundPlan::Copy>& copies) {
  if (copies.empty()) return;
  Assignments assignments;
  for (const auto& [from, to, combine] : copies) assignments.assign(to, from, combine);
  assignments.finish();
}

void make_copies(std::span<const PendingPlan::Part> parts) {
  Assignments assignments;
  for (const auto& [plan, arrays] : parts) {
    for (const auto& [from, to, combines] : plan->copies) {
      assignments.assign(region_of(arrays[to.array], to), region_of(arrays[from.array], from),
                         combines ? std::optional(plan->op) : std::nullopt);
    }
  }
  assignments.finish();
}

// Returns the transfers of sparse plans, in lists that the group's next call reuses. So a steady
// time step allocates nothing.
P2POps& transfers_of(ProcessGroup& group, std::span<const PendingPlan::Part> parts) {
  P2POps& ops = group.spare_ops();
  ops.sends.clear();
  ops.receives.clear();
  ops.most_peers = 1;
  for (const auto& [plan, arrays] : parts) {
    for (const auto& [peer, cells, combines] : plan->sends)
      ops.sends.push_back({peer, region_of(arrays[cells.array], cells)});
    for (const auto& [peer, cells, combines] : plan->receives) {
      ops.receives.push_back({peer, region_of(arrays[cells.array], cells),
                              combines ? std::optional(plan->op) : std::nullopt});
    }
    ops.most_peers =
        std::max(ops.most_peers, plan->most_peers > 0 ? plan->most_peers : group.size());
  }
  return ops;
}

// Copies what the sends read into new memory, which they then read instead.
std::shared_ptr<Storage> snapshot(std::vector<Transfer>& sends, Device device) {
  constexpr int64_t kAlignment = 64;
  int64_t bytes = 0;
  for (const Transfer& send : sends) bytes += round_up(send.region.bytes(), kAlignment);
  std::shared_ptr<Storage> copies = allocate_scratch(bytes, device);
  if (copies == nullptr) return nullptr;
  Assignments assignments;
  std::byte* next = copies->data();
  for (Transfer& send : sends) {
    Region packed = compact_region(next, send.region.dtype, send.region.shape, device);
    packed.storage = copies.get();
    assignments.assign(packed, send.region);
    send.region = packed;
    next += round_up(packed.bytes(), kAlignment);
  }
  assignments.finish();
  return copies;
}

}  // namespace

void execute(ProcessGroup& group, const Signature& signature, const CommPlan& plan, Arrays arrays,
             const Describe& describe) {
  if (plan.pattern != Pattern::kSparse) {
    BoundPlan bound(plan, group.network(), arrays);
    return execute(group, signature, bound, arrays, describe);
  }
  if (!plan.is_local) run_deferred_exchanges();
  const PendingPlan::Part part = {&plan, arrays};
  make_copies({&part, 1});
  if (plan.is_local) return;
  const P2POps& ops = transfers_of(group, {&part, 1});
  explaining_mismatch(group, describe, [&] { group.exchange(group.sign(signature), ops); });
}

void execute(ProcessGroup& group, const Signature& signature, BoundPlan& plan, Arrays arrays,
             const Describe& describe) {
  if (plan.is_local()) return execute_locally(plan, arrays);
  run_deferred_exchanges();
  const std::shared_ptr<Storage> scratch = allocate_scratch(plan.scratch_bytes(), group.device());
  plan.aim_at(arrays, scratch.get());
  explaining_mismatch(group, describe, [&] {
    const SignedCall call = group.sign(signature);
    for (const BoundPlan::BoundRound& round : plan.rounds()) {
      make_copies(round.copies);
      round.native ? group.wait(group.start_native(call, *round.native, round.ops))
                   : group.exchange(call, round.ops);
    }
  });
}

void execute_locally(BoundPlan& plan, Arrays arrays) {
  plan.aim_at(arrays, nullptr);
  make_copies(plan.rounds()[0].copies);
}

PendingPlan::PendingPlan(ProcessGroup& group, const Signature& signature,
                         std::span<const CommPlan> stages, Arrays arrays)
    : PendingPlan(group) {
  bound_.emplace(stages, group.network(), arrays);
  if (bound_->is_local()) {
    execute_locally(*bound_, arrays);
    return;
  }
  run_deferred_exchanges();
  scratch_ = allocate_scratch(bound_->scratch_bytes(), group.device());
  bound_->aim_at(arrays, scratch_.get());
  call_ = group.sign(signature);
  start_next_round();
}

PendingPlan::PendingPlan(ProcessGroup& group, const Signature& signature,
                         std::span<const Part> parts, Reads reads, const Describe& describe)
    : PendingPlan(group) {
  run_deferred_exchanges();
  P2POps& ops = transfers_of(group, parts);
  if (reads == Reads::kAtStart) scratch_ = snapshot(ops.sends, group.device());
  explaining_mismatch(group, describe, [&] { request_ = group.start(group.sign(signature), ops); });
  // The copies come last, since peers may be waiting already.
  make_copies(parts);
}

PendingPlan::~PendingPlan() {
  try {
    if (request_) group_.wait(*request_);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the group has failed for good.
  }
}

void PendingPlan::start_next_round() {
  while (true) {
    const BoundPlan::BoundRound& round = bound_->rounds()[next_round_++];
    make_copies(round.copies);
    if (round.runs_on) {
      group_.exchange(call_, round.ops);
      continue;
    }
    request_ = round.native ? group_.start_native(call_, *round.native, round.ops)
                            : group_.start(call_, round.ops);
    return;
  }
}

bool PendingPlan::advance() {
  if (!request_) return true;
  run_deferred_exchanges();
  group_.wait(*request_);
  request_.reset();
  if (bound_ && next_round_ < bound_->rounds().size()) {
    start_next_round();
    return false;
  }
  scratch_.reset();
  return true;
}

void PendingPlan::wait(const Describe& describe) {
  explaining_mismatch(group_, describe, [this] {
    while (!advance()) {
    }
  });
}

}  // namespace shardtensor::internal
