#include "shardtensor/fusion/blocks.h"

#include <algorithm>
#include <optional>

namespace shardtensor::internal {
namespace {

using cpu::ColumnRun;

// Returns, for each dimension, the indices at which some source starts a run or changes owner.
std::vector<std::vector<int64_t>> cell_bounds(const Box& shard,
                                              const std::vector<std::vector<BlockSource>>& slots) {
  std::vector<std::vector<int64_t>> bounds;
  for (int dim = 0; dim < shard.shape.size(); ++dim) {
    const Range range = range_of(shard, dim);
    std::vector<int64_t> points = {range.begin, range.end};
    for (const std::vector<BlockSource>& sources : slots) {
      for (const BlockSource& source : sources) {
        for (const OwnedRun& part : owned_runs(source.map->dims[dim], range, source.layout))
          points.insert(points.end(), {part.run.begin, part.run.end});
      }
    }
    std::ranges::sort(points);
    points.erase(std::unique(points.begin(), points.end()), points.end());
    bounds.push_back(std::move(points));
  }
  return bounds;
}

bool has_index(const Box& box, const Shape& index) {
  for (int dim = 0; dim < index.size(); ++dim) {
    if (index[dim] < box.offset[dim] || index[dim] >= box.offset[dim] + box.shape[dim])
      return false;
  }
  return true;
}

// Returns where a source has a cell whose first column is `column`, unless it leaves that cell out.
std::optional<ColumnRun> locate(const BlockSource& source, const Box& cell, int64_t column) {
  const IndexMap& map = *source.map;
  const int ndim = cell.shape.size();
  if (map.is_empty) return std::nullopt;
  Shape first = map.fixed;
  Shape last = map.fixed;
  Shape steps = Shape::filled(ndim, 0);
  for (int dim = 0; dim < ndim; ++dim) {
    const IndexRun* run = map.dims[dim].run_at(cell.offset[dim]);
    if (run == nullptr) return std::nullopt;
    if (const int own = map.dims[dim].source; own != IndexMap::kNoDim) {
      first[own] = run->at(cell.offset[dim]);
      last[own] = first[own] + (cell.shape[dim] - 1) * run->step;
      steps[dim] = run->step;
    }
  }
  const ArrayBox& box = *std::ranges::find_if(source.boxes, [&](const ArrayBox& candidate) {
    return source.layout == nullptr ||
           (has_index(candidate.cells, first) && has_index(candidate.cells, last));
  });
  ColumnRun run = {box.array};
  for (int own = 0; own < box.strides.size(); ++own)
    run.offset += (first[own] - box.cells.offset[own]) * box.strides[own];
  for (int dim = 0; dim < ndim; ++dim) {
    const bool moves = steps[dim] != 0 && !box.strides.empty();
    const int64_t step = moves ? steps[dim] * box.strides[map.dims[dim].source] : 0;
    dim + 1 < ndim ? run.leading_steps.push_back(step) : void(run.step = step);
  }
  run.offset -= column * run.step;
  return run;
}

void add_cell(const std::vector<BlockSource>& sources, const Box& cell, Range columns, int zeros,
              absl::InlinedVector<ColumnRun, 1>& runs) {
  std::optional<ColumnRun> run;
  for (size_t index = 0; index < sources.size() && !run; ++index)
    run = locate(sources[index], cell, columns.begin);
  if (!run) run.emplace().array = zeros;
  run->leading_steps.resize(std::max(cell.shape.size() - 1, 0));
  const bool continues = !runs.empty() && runs.back().array == run->array &&
                         runs.back().offset == run->offset && runs.back().step == run->step &&
                         runs.back().leading_steps == run->leading_steps;
  if (!continues) runs.emplace_back(std::move(*run)).begin = columns.begin;
  runs.back().end = columns.end;
}

}  // namespace

void add_blocks(cpu::FusedSweep& sweep, const Box& shard,
                const std::vector<std::vector<BlockSource>>& slots, int zeros, int first_patch) {
  if (shard.empty()) return;
  const std::vector<std::vector<int64_t>> bounds = cell_bounds(shard, slots);
  const int last = shard.shape.size() - 1;
  const std::vector<int64_t> column_bounds = last >= 0 ? bounds[last] : std::vector<int64_t>{0, 1};
  Shape counts;
  for (int dim = 0; dim < last; ++dim) counts.push_back(std::ssize(bounds[dim]) - 1);
  Shape choice = Shape::filled(counts.size(), 0);
  do {
    Box cell = shard;
    Shape leading;
    for (int dim = 0; dim < last; ++dim) {
      cell.offset[dim] = bounds[dim][choice[dim]];
      cell.shape[dim] = bounds[dim][choice[dim] + 1] - cell.offset[dim];
      leading.push_back(cell.shape[dim]);
    }
    cpu::FusedSweep::Runs runs(slots.size());
    for (size_t index = 0; index + 1 < column_bounds.size(); ++index) {
      const Range columns = {column_bounds[index] - column_bounds[0],
                             column_bounds[index + 1] - column_bounds[0]};
      if (last >= 0) {
        cell.offset[last] = column_bounds[index];
        cell.shape[last] = columns.length();
      }
      for (size_t slot = 0; slot < slots.size(); ++slot)
        add_cell(slots[slot], cell, columns, zeros, runs[slot]);
    }
    sweep.add_block(leading, column_bounds.back() - column_bounds[0], std::move(runs), first_patch);
  } while (advance(choice, counts));
}

}  // namespace shardtensor::internal
