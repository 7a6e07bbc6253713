#include "shardtensor/planner/routes/patch_plan.h"

#include <algorithm>
#include <set>

namespace shardtensor::internal {
namespace {

// Makes `box` the union of the two boxes, if that is a box. Returns whether it is.
bool absorb(Box& box, const Box& other) {
  Box hull = box;
  for (int dim = 0; dim < box.shape.size(); ++dim) {
    hull.offset[dim] = std::min(box.offset[dim], other.offset[dim]);
    hull.shape[dim] = std::max(range_of(box, dim).end, range_of(other, dim).end) - hull.offset[dim];
  }
  const int64_t together =
      box.shape.numel() + other.shape.numel() - intersect(box, other).shape.numel();
  if (together != hull.shape.numel()) return false;
  box = hull;
  return true;
}

void add_patch(std::vector<Patch>& patches, Patch patch) {
  const auto joins = [&](const Patch& other) {
    return other.array == patch.array && other.owner == patch.owner &&
           absorb(patch.cells, other.cells);
  };
  while (std::erase_if(patches, joins) != 0) {
  }
  patches.push_back(patch);
}

// Returns the patches of the rank at `place`. Their owners call this too, and get the same list.
std::vector<Patch> patches_at(std::span<const MappedRead> reads, const Coordinate& place) {
  std::vector<Patch> patches;
  for (const auto& [array, source, result, map] : reads) {
    const Box results = result->box_at(place);
    std::vector<absl::InlinedVector<OwnedRun, 4>> runs;
    Shape counts;
    for (int dim = 0; dim < result->ndim(); ++dim) {
      runs.push_back(owned_runs(map->dims[dim], range_of(results, dim), source));
      counts.push_back(std::ssize(runs.back()));
    }
    if (counts.numel() == 0) continue;
    Shape choice = Shape::filled(counts.size(), 0);
    do {
      Coordinate owner = place;
      Box cells = {map->fixed, Shape::filled(source->ndim(), 1)};
      for (int dim = 0; dim < counts.size(); ++dim) {
        const int own = map->dims[dim].source;
        if (own == IndexMap::kNoDim) continue;
        const OwnedRun& run = runs[dim][choice[dim]];
        source->move_to_piece(own, run.piece, owner);
        cells.offset[own] = run.sources().begin;
        cells.shape[own] = run.sources().length();
      }
      if (owner != place) add_patch(patches, {array, source->topology().rank_at(owner), cells});
    } while (advance(choice, counts));
  }
  return patches;
}

// Adds the mesh indices of the ranks that may read the shard of the rank at `place`.
void add_readers(const MappedRead& read, const Coordinate& place, std::set<int>& readers) {
  std::vector<Coordinate> found = {place};
  for (int dim = 0; dim < read.result->ndim(); ++dim) {
    const IndexMap::Dim& mapped = read.map->dims[dim];
    if (mapped.source == IndexMap::kNoDim || read.source->pieces(mapped.source) == 1) continue;
    const int64_t own = read.source->piece_at(mapped.source, place);
    const CutPoints points = read.result->cut_points(dim);
    std::vector<Coordinate> moved;
    for (int64_t piece = 0; piece < points.pieces(); ++piece) {
      const auto runs = owned_runs(mapped, {points[piece], points[piece + 1]}, read.source);
      if (std::ranges::count(runs, own, &OwnedRun::piece) == 0) continue;
      for (const Coordinate& reader : found)
        read.result->move_to_piece(dim, piece, moved.emplace_back(reader));
    }
    found = std::move(moved);
  }
  for (const Coordinate& reader : found) {
    if (reader != place) readers.insert(read.source->topology().index_at(reader));
  }
}

}  // namespace

PatchPlan plan_patches(std::span<const MappedRead> reads, int sources, const Coordinate& place) {
  const MeshTopology& topology = reads[0].source->topology();
  PatchPlan plan = {patches_at(reads, place), {}};
  for (int index = 0; index < std::ssize(plan.patches); ++index) {
    const Patch& patch = plan.patches[index];
    plan.exchange.receives.push_back({patch.owner, {sources + index, whole(patch.cells.shape)}});
  }

  std::set<int> readers;
  std::vector<Shape> origins(sources);
  for (const MappedRead& read : reads) {
    add_readers(read, place, readers);
    origins[read.array] = read.source->box_at(place).offset;
    plan.exchange.most_peers =
        std::max(plan.exchange.most_peers, most_neighbors(*read.source, [](int) { return true; }));
  }
  for (const int reader : readers) {
    for (const Patch& patch : patches_at(reads, topology.coordinate_at(reader))) {
      if (patch.owner != topology.rank_at(place)) continue;
      plan.exchange.sends.push_back(
          {topology.rank_at(reader),
           {patch.array, relative_to(patch.cells, origins[patch.array])}});
    }
  }
  return plan;
}

}  // namespace shardtensor::internal
