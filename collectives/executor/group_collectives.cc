#include "shardtensor/collectives/executor/group_collectives.h"

#include <algorithm>
#include <array>

#include "shardtensor/base/gpu/events.h"
#include "shardtensor/base/memory/deferred_work.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/hash.h"
#include "shardtensor/base/util/lru_cache.h"

namespace shardtensor::internal {

/// A group's last few all-reduces and all-gathers. A solver makes the same ones at every step.
struct RecentCollectives {
  struct Entry {
    std::optional<ReduceOp> op;  ///< This is empty for an all-gather.
    DType dtype;
    Shape shape;
    Shape input_strides;
    Shape output_strides;
    BoundPlan plan;
  };

  LruList<Entry> entries{8};
};

namespace {

void add_array_to(Signature& signature, const Region& array) {
  signature.dtype = signature.dtype.value_or(array.dtype);
  signature.specs.add({.shape = static_cast<uint32_t>(Hash().add_all(array.shape).value())});
}

// Runs an all-reduce, or without `op` an all-gather.
void run_repeated(ProcessGroup& group, const Signature& signature, std::optional<ReduceOp> op,
                  const Region& input, const Region& output, const Describe& describe) {
  // Deferred operators run first, since their collectives could push this one's plan out of the
  // cache.
  run_deferred_exchanges();
  const std::array arrays = {input, output};
  std::shared_ptr<RecentCollectives>& recent = group.recent_collectives();
  if (recent == nullptr) recent = std::make_shared<RecentCollectives>();
  RecentCollectives::Entry* entry = recent->entries.find([&](const RecentCollectives::Entry& kept) {
    return kept.op == op && kept.dtype == input.dtype && kept.shape == input.shape &&
           kept.input_strides == input.strides && kept.output_strides == output.strides;
  });
  if (entry == nullptr) {
    const Box all = whole(input.shape);
    const CommPlan plan =
        op ? plan_all_reduce(group.participants(), *op, {0, all}, {1, all})
           : plan_flat_all_gather(group.participants(), std::vector(group.size(), input.shape[0]));
    entry = &recent->entries.add({op, input.dtype, input.shape, input.strides, output.strides,
                                  BoundPlan(plan, group.network(), arrays)});
  }
  execute(group, signature, entry->plan, arrays, describe);
}

}  // namespace

void barrier(ProcessGroup& group, const Signature& signature) {
  if (!group.device().is_cpu()) cuda::wait_for(signature.operation, current_stream(group.device()));
  const Region nothing = compact_region(nullptr, DType::kUInt8, {0});
  run_repeated(group.on_cpu(), signature, ReduceOp::kSum, nothing, nothing, {});
}

void broadcast(ProcessGroup& group, Signature signature, int root, const Region& data) {
  const auto found = std::ranges::find(group.ranks(), root);
  if (found == group.ranks().end()) {
    fail_argument("%s: the root, rank %d, is not in the group; choose one of its %d members",
                  signature.operation, root, group.size());
  }
  signature.root = root;
  add_array_to(signature, data);
  CommPlan plan = {.pattern = Pattern::kBroadcast,
                   .participants = group.participants(),
                   .root = static_cast<int>(found - group.ranks().begin())};
  (root == group.rank() ? plan.sends : plan.receives).push_back({root, {0, whole(data.shape)}});
  execute(group, signature, plan, {&data, 1});
}

void all_gather(ProcessGroup& group, const Signature& signature, const Region& input,
                const Region& output) {
  run_repeated(group, signature, std::nullopt, input, output, {});
}

void all_reduce(ProcessGroup& group, Signature signature, ReduceOp op, const Region& input,
                const Region& output, const Describe& describe) {
  signature.reduction = op;
  add_array_to(signature, input);
  run_repeated(group, signature, op, input, output, describe);
}

}  // namespace shardtensor::internal
