#include "shardtensor/stencil/reductions.h"

#include <algorithm>

#include "shardtensor/core/align.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/spec_builder.h"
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

}  // namespace

RunningTotals::RunningTotals(const CellSpace& space, std::span<const Parameter> parameters,
                             int64_t cells)
    : space_(space) {
  if (std::ranges::count(parameters, Role::kReduce, &Parameter::role) == 0) return;
  const ShardTensor& lead = space.lead().tensor;
  if (lead.mesh().state().topology.size() > 1 &&
      std::ranges::any_of(lead.placements(), &Placement::is_shard))
    permit_communication([] { return "combine its reductions over the ranks"; });
  if (lead.device().is_cpu()) {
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
        fresh_totals(parameter.op, {blocks_ * row_length_}, parameter.dtype, lead.device());
  }
}

void RunningTotals::bind(std::span<Rows::Operand> operands, int64_t block) const {
  for (const auto& [position, parameter, totals] : reductions_) {
    std::byte* const data = static_cast<std::byte*>(totals.raw_data());
    operands[position] = {data + block * row_length_ * item_size(totals.dtype()), 1, 0, 0, 0};
  }
}

ShardSpec RunningTotals::spec_of_terms(ReduceOp op, int64_t count) const {
  const ShardTensor& lead = space_.lead().tensor;
  std::vector<Placement> placements = lead.placements();
  for (Placement& placement : placements) {
    if (placement.is_shard()) placement = Partial(op);
  }
  return ShardSpec(lead.mesh(), {count}, std::move(placements));
}

void RunningTotals::finish(uint64_t lineage, std::span<ShardTensor> results) const {
  const DeviceMesh& mesh = space_.lead().tensor.mesh();
  for (size_t first = 0; first < reductions_.size(); ++first) {
    if (results[first].defined()) continue;
    // Reductions of one kind share a message.
    const ReduceOp op = reductions_[first].parameter.op;
    const DType wide = widest(reductions_[first].parameter.dtype);
    std::vector<size_t> alike;
    for (size_t index = first; index < reductions_.size(); ++index) {
      const Parameter& parameter = reductions_[index].parameter;
      if (parameter.op == op && widest(parameter.dtype) == wide) alike.push_back(index);
    }
    const int64_t count = std::ssize(alike);
    const ShardTensor terms = from_part(spec_of_terms(op, count), wide, [&] {
      Tensor own = fresh_totals(op, {count}, wide, mesh.device());
      for (int64_t slot = 0; slot < count; ++slot)
        reduce_into(op, own.slice(0, slot, slot + 1), reductions_[alike[slot]].totals);
      return own;
    });
    const ShardTensor all =
        reshard_if_needed(with_lineage(terms, lineage), replicated_spec(mesh, {count}));
    for (int64_t slot = 0; slot < count; ++slot) {
      const size_t index = alike[slot];
      const DType dtype = reductions_[index].parameter.dtype;
      results[index] =
          with_lineage(from_part(replicated_spec(mesh, {}), dtype,
                                 [&] { return all.local().select(0, slot).astype(dtype); }),
                       hash_of("Reduction", lineage, index));
    }
  }
}

}  // namespace shardtensor::internal
