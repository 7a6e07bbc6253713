#include "shardtensor/planner/routes/index_map.h"

#include <algorithm>

#include "shardtensor/base/util/hash.h"

namespace shardtensor::internal {
namespace {

// Returns the indices of `run` that read the `sources`.
Range indices_reading(const IndexRun& run, Range sources) {
  const int64_t length = run.end - run.begin;
  const auto steps_to = [&](int64_t distance) {
    return run.begin +
           std::min(ceil_div(std::max<int64_t>(distance, 0), std::abs(run.step)), length);
  };
  if (run.step > 0) return {steps_to(sources.begin - run.start), steps_to(sources.end - run.start)};
  if (run.step < 0)
    return {steps_to(run.start - sources.end + 1), steps_to(run.start - sources.begin + 1)};
  const bool is_within = run.start >= sources.begin && run.start < sources.end;
  return {run.begin, is_within ? run.end : run.begin};
}

void append_or_extend(IndexMap::Dim& dim, const IndexRun& run) {
  IndexRun* last = dim.runs.empty() ? nullptr : &dim.runs.back();
  if (last != nullptr && last->end == run.begin && last->step == run.step &&
      last->at(run.begin) == run.start) {
    last->end = run.end;
  } else {
    dim.runs.push_back(run);
  }
}

IndexMap::Dim composed(const IndexMap::Dim& first, const IndexMap::Dim& second) {
  IndexMap::Dim both = {second.source};
  for (const IndexRun& outer : first.runs) {
    for (size_t index = 0; index < second.runs.size(); ++index) {
      const IndexRun& inner = second.runs[outer.step < 0 ? second.runs.size() - 1 - index : index];
      const Range shared = indices_reading(outer, {inner.begin, inner.end});
      if (shared.length() <= 0) continue;
      append_or_extend(both, {shared.begin, shared.end, inner.at(outer.at(shared.begin)),
                              outer.step * inner.step});
    }
  }
  return both;
}

bool have_same_axes(const Layout& a, int dim_of_a, const Layout& b, int dim_of_b) {
  for (int axis = 0; axis < a.topology().axes(); ++axis) {
    if (a.topology().shape()[axis] > 1 &&
        (a.placements()[axis] == Shard(dim_of_a)) != (b.placements()[axis] == Shard(dim_of_b)))
      return false;
  }
  return true;
}

bool stays_within_pieces(const IndexMap::Dim& dim, const CutPoints& results,
                         const CutPoints& sources) {
  const bool is_unmoved =
      dim.runs.size() == 1 && dim.runs[0].step == 1 && dim.runs[0].start == dim.runs[0].begin;
  if (is_unmoved && results == sources) return true;
  for (int64_t piece = 0; piece < results.pieces(); ++piece) {
    for (const OwnedRun& part : owned_runs(dim, {results[piece], results[piece + 1]}, nullptr)) {
      const Range read = part.sources();
      if (read.begin < sources[piece] || read.end > sources[piece + 1]) return false;
    }
  }
  return true;
}

}  // namespace

const IndexRun* IndexMap::Dim::run_at(int64_t index) const {
  const auto found = std::ranges::upper_bound(runs, index, {}, &IndexRun::end);
  return found != runs.end() && found->begin <= index ? &*found : nullptr;
}

IndexMap IndexMap::broadcast(const Shape& source, const Shape& result) {
  IndexMap map;
  map.fixed = Shape::filled(source.size(), 0);
  map.dims.resize(result.size());
  for (int dim = 0; dim < result.size(); ++dim) {
    const int own = dim - (result.size() - source.size());
    map.dims[dim].source = std::max(own, kNoDim);
    map.dims[dim].runs.push_back(
        {0, result[dim], 0, own >= 0 && source[own] == result[dim] ? 1 : 0});
  }
  return map;
}

IndexMap IndexMap::then(const IndexMap& next) const {
  IndexMap both = {{}, next.fixed, is_empty || next.is_empty};
  Shape is_moved = Shape::filled(fixed.size(), 0);
  for (const Dim& dim : dims) {
    both.dims.push_back(dim.source == kNoDim ? dim : composed(dim, next.dims[dim.source]));
    if (dim.source != kNoDim) is_moved[dim.source] = 1;
  }
  for (int middle = 0; middle < fixed.size(); ++middle) {
    if (is_moved[middle] != 0) continue;
    const Dim& dim = next.dims[middle];
    const IndexRun* run = dim.run_at(fixed[middle]);
    both.is_empty |= run == nullptr;
    if (run != nullptr && dim.source != kNoDim) both.fixed[dim.source] = run->at(fixed[middle]);
  }
  return both;
}

int64_t IndexMap::count() const {
  int64_t product = is_empty ? 0 : 1;
  for (const Dim& dim : dims) {
    int64_t indices = 0;
    for (const IndexRun& run : dim.runs) indices += run.end - run.begin;
    product *= indices;
  }
  return product;
}

uint64_t IndexMap::hash() const {
  uint64_t sum = is_empty ? 1 : 0;
  for (const int64_t index : fixed) sum = combine_hashes(sum, index + 1);
  for (const Dim& dim : dims) {
    sum = Hash().add(combine_hashes(sum, dim.source)).value();
    for (const IndexRun& run : dim.runs) {
      for (const int64_t word : {run.begin, run.end, run.start, run.step})
        sum = combine_hashes(sum, word + 1);
    }
  }
  return Hash().add(sum).value();
}

MapReach reach_of(const IndexMap& map, const Layout& result, const Layout& source) {
  bool crosses = false;
  for (int own = 0; own < source.ndim(); ++own) {
    if (source.pieces(own) == 1) continue;
    const auto found = std::ranges::find(map.dims, own, &IndexMap::Dim::source);
    const auto dim = static_cast<int>(found - map.dims.begin());
    if (found == map.dims.end() || !have_same_axes(result, dim, source, own))
      return MapReach::kOtherLayout;
    crosses =
        crosses || !stays_within_pieces(*found, result.cut_points(dim), source.cut_points(own));
  }
  return crosses && map.count() > 0 ? MapReach::kOtherShards : MapReach::kOwnShard;
}

Range OwnedRun::sources() const {
  const int64_t last = run.at(run.end - 1);
  return {std::min(run.start, last), std::max(run.start, last) + 1};
}

absl::InlinedVector<OwnedRun, 4> owned_runs(const IndexMap::Dim& dim, Range results,
                                            const Layout* source) {
  const bool is_sharded =
      source != nullptr && dim.source != IndexMap::kNoDim && source->pieces(dim.source) > 1;
  absl::InlinedVector<OwnedRun, 4> parts;
  for (const IndexRun& run : dim.runs) {
    const int64_t end = std::min(run.end, results.end);
    for (int64_t begin = std::max(run.begin, results.begin); begin < end;) {
      OwnedRun part = {{begin, end, run.at(begin), run.step}, 0};
      if (is_sharded) {
        const CutPoints points = source->cut_points(dim.source);
        part.piece = source->piece_holding(dim.source, part.run.start);
        part.run.end = indices_reading(part.run, {points[part.piece], points[part.piece + 1]}).end;
      }
      begin = part.run.end;
      parts.push_back(part);
    }
  }
  return parts;
}

}  // namespace shardtensor::internal
