#include "shardtensor/stencil/reductions.h"

#include <absl/container/inlined_vector.h>

#include <algorithm>
#include <memory>

#include "shardtensor/base/util/lru_cache.h"
#include "shardtensor/core/align.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/kernels/reduce.h"

namespace shardtensor::internal {
namespace {

// A row of totals stays in the first-level cache, and costs little beside its block's cells.
constexpr int64_t kFewestTotalsInRow = 256;
constexpr int64_t kMostTotalsInRow = 2048;
constexpr int64_t kCellsForEachTotal = 32;
constexpr int64_t kMostBlocksOfTotals = 128;
// This many threads keep the largest GPUs busy.
constexpr int64_t kMostGpuTotals = 1 << 18;
constexpr size_t kMostCachedReductions = 64;

// These layouts serve the reductions that share a message.
struct ReductionLayouts {
  std::shared_ptr<const Layout> terms;   // Each rank has its own totals, one for each reduction.
  std::shared_ptr<const Layout> totals;  // Each rank has the totals of all ranks.
  std::shared_ptr<const Layout> scalar;  // This is the layout of one result.
};

// Returns the layouts for `count` reductions by `op` over cells that are placed as `cells` is.
// Making them would cost as much as the rest of a small kernel, so they are cached.
ReductionLayouts layouts_for(const Layout& cells, ReduceOp op, int64_t count) {
  thread_local LruCache<HashKey, ReductionLayouts> cache(kMostCachedReductions);
  const MeshTopology& topology = cells.topology();
  const HashKey key = {hash_of("Totals", topology, hash_placements(cells.placements()), op, count)};
  return cache.get(key, [&] {
    const auto layout = [&](const Shape& shape, const std::vector<Placement>& placements) {
      return std::make_shared<const Layout>(operation(), topology, shape, placements);
    };
    const std::vector<Placement> replicated(topology.axes(), Replicate());
    std::vector<Placement> partial = replicated;
    for (int axis = 0; axis < topology.axes(); ++axis) {
      if (cells.placements()[axis].is_shard() && topology.shape()[axis] > 1)
        partial[axis] = Partial(op);
    }
    return ReductionLayouts{layout({count}, partial), layout({count}, replicated),
                            layout({}, replicated)};
  });
}

}  // namespace

RunningTotals::RunningTotals(const CellSpace& space, std::span<const Parameter> parameters,
                             int64_t cells)
    : space_(space) {
  if (std::ranges::count(parameters, Role::kReduce, &Parameter::role) == 0) return;
  const ShardTensor& lead = space.lead().tensor;
  if (lead.mesh().state().topology.size() > 1 &&
      std::ranges::any_of(lead.placements(), &Placement::is_shard))
    permit_communication([] { return "combine its reductions over the ranks"; });
  if (space.device.is_cpu()) {
    const int64_t totals = round_up(cells / kCellsForEachTotal + 1, kFewestTotalsInRow);
    row_length_ = std::min(totals, kMostTotalsInRow);
    blocks_ = std::min(totals / row_length_, kMostBlocksOfTotals);
  } else {
    row_length_ = round_up(std::clamp<int64_t>(cells, 1, kMostGpuTotals), Geometry::kBlockThreads);
  }
  for (int position = 0; position < std::ssize(parameters); ++position) {
    const Parameter& parameter = parameters[position];
    if (parameter.role != Role::kReduce) continue;
    reductions_.push_back({position, parameter, {}});
    if (!lead.mesh().is_member()) continue;
    reductions_.back().totals =
        fresh_totals(parameter.op, {blocks_ * row_length_}, parameter.dtype, space.device);
  }
}

void RunningTotals::bind(std::span<Rows::Operand> operands, int64_t block) const {
  for (const auto& [position, parameter, totals] : reductions_) {
    std::byte* const data = static_cast<std::byte*>(totals.raw_data());
    operands[position] = {data + block * row_length_ * item_size(totals.dtype()), 1, 0, 0, 0};
  }
}

void RunningTotals::finish(uint64_t lineage, std::span<ShardTensor> results) const {
  const ShardSpec& cells = space_.lead().state().spec;
  const DeviceMesh& mesh = cells.mesh();
  for (size_t first = 0; first < reductions_.size(); ++first) {
    if (results[first].defined()) continue;
    // Reductions of one kind share a message.
    const ReduceOp op = reductions_[first].parameter.op;
    const DType wide = widest(reductions_[first].parameter.dtype);
    absl::InlinedVector<size_t, 8> alike;
    for (size_t index = first; index < reductions_.size(); ++index) {
      const Parameter& parameter = reductions_[index].parameter;
      if (parameter.op == op && widest(parameter.dtype) == wide) alike.push_back(index);
    }
    const int64_t count = std::ssize(alike);
    const ReductionLayouts layouts = layouts_for(cells.layout(), op, count);
    const ShardTensor terms = from_part(ShardSpec(mesh, layouts.terms), wide, [&] {
      Tensor own = fresh_totals(op, {count}, wide, space_.device);
      for (int64_t slot = 0; slot < count; ++slot)
        reduce_into(op, own.slice(0, slot, slot + 1), reductions_[alike[slot]].totals);
      return own;
    });
    const ShardTensor all =
        reshard_if_needed(with_lineage(terms, lineage), ShardSpec(mesh, layouts.totals));
    for (int64_t slot = 0; slot < count; ++slot) {
      const size_t index = alike[slot];
      const DType dtype = reductions_[index].parameter.dtype;
      results[index] =
          with_lineage(from_part(ShardSpec(mesh, layouts.scalar), dtype,
                                 [&] { return all.local().select(0, slot).astype(dtype); }),
                       hash_of("Reduction", lineage, index));
    }
  }
}

}  // namespace shardtensor::internal
