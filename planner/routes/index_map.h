#pragma once

// Slices, rolls, flips, pads, transpositions and broadcasts all take each element of their result
// from one element of their operand. An `IndexMap` says which, so that a chain of them is one read.

#include <absl/container/inlined_vector.h>

#include <cstdint>

#include "shardtensor/planner/routes/runs.h"

namespace shardtensor::internal {

/// The result's indices from `begin` up to `end` read the source from `start` on, moving by `step`.
struct IndexRun {
  int64_t at(int64_t index) const { return start + (index - begin) * step; }

  friend bool operator==(const IndexRun&, const IndexRun&) = default;

  int64_t begin;
  int64_t end;
  int64_t start;
  int64_t step;
};

/// Maps indices of a result to those of a source, one dimension at a time. It may leave some
/// indices out.
struct IndexMap {
  static constexpr int kNoDim = -1;

  struct Dim {
    /// Returns the run that has `index`, or null.
    const IndexRun* run_at(int64_t index) const;

    friend bool operator==(const Dim&, const Dim&) = default;

    /// This is the dimension of the source that moves with this one, or `kNoDim`.
    int source = kNoDim;
    /// The runs are in ascending order, and do not overlap.
    absl::InlinedVector<IndexRun, 2> runs = {};
  };

  static IndexMap identity(const Shape& shape) { return broadcast(shape, shape); }
  static IndexMap broadcast(const Shape& source, const Shape& result);

  /// Returns the map that applies this one and then `next`.
  IndexMap then(const IndexMap& next) const;
  /// Returns the number of indices that are not left out.
  int64_t count() const;
  uint64_t hash() const;

  friend bool operator==(const IndexMap&, const IndexMap&) = default;

  /// There is one entry for each dimension of the result.
  absl::InlinedVector<Dim, 3> dims = {};
  /// For each dimension of the source that none of the result moves, this is its one index. It is 0
  /// for the others.
  Shape fixed = {};
  /// This leaves out every index, even if there are no dimensions.
  bool is_empty = false;
};

/// Says where the ranks find the elements that a map reads.
enum class MapReach : uint8_t {
  /// Every rank holds all that its shard of the result reads.
  kOwnShard,
  /// The source is sharded along the same dimensions, but some rank reads another's shard.
  kOtherShards,
  /// Other axes shard the source, so reading it takes a redistribution.
  kOtherLayout,
};

MapReach reach_of(const IndexMap& map, const Layout& result, const Layout& source);

/// A part of a run that lies within one piece of the source.
struct OwnedRun {
  /// Returns the range of the source that the run touches.
  Range sources() const;

  IndexRun run;
  int64_t piece;
};

/// Cuts the runs of `dim` to the `results`, and at the ends of the source's pieces. A null `source`
/// is not sharded.
absl::InlinedVector<OwnedRun, 4> owned_runs(const IndexMap::Dim& dim, Range results,
                                            const Layout* source);

}  // namespace shardtensor::internal
