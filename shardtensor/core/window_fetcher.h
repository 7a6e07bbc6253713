#pragma once

// For operators whose results each depend on a window of an input. The result is partitioned first,
// and each rank fetches the box of the input that its part needs. Its own cells stay where they
// are, and it works through tiles, so no padded copy of a shard is ever made.

#include <functional>
#include <vector>

#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/planner/routes/window_plan.h"

namespace shardtensor::internal {

/// How one dimension of a result depends on the same one of an input.
struct ReceptiveField {
  /// Each result needs the input at its own index.
  static ReceptiveField alike() { return {}; }
  /// Each needs all of the rank's piece.
  static ReceptiveField whole_piece() { return {nullptr, true}; }

  /// The positions that some results, at least one, need. It covers those of any fewer.
  std::function<Range(Range results)> positions_for = nullptr;
  bool is_whole_piece = false;
  /// The most results that a tile has along the dimension.
  int64_t longest = INT64_MAX;
};

/// Runs inside an `OperatorCall`, and heeds `no_communication`.
class WindowFetcher {
 public:
  /// A box of this rank's part of the result.
  struct Tile {
    Box local;
    Box global;
    /// The input's that it needs.
    Box positions;
  };

  /// The box of the input that this rank's tiles need, in pieces.
  class FetchedWindow {
   public:
    /// A view of the rank's part where that has all the positions, and else a compact copy.
    Tensor read(const Box& positions) const;
    /// The adjoint of `read`. It is called once for each tile, in their order.
    void add(const Tile& tile, const Tensor& terms) const;

   private:
    friend class WindowFetcher;

    FetchedWindow(const WindowFetcher& windows, const Tensor& part);
    template <typename Fn>
    void for_each_overlap(const Box& positions, const Tensor& other, Fn fn) const;
    void exchange(bool is_adjoint) const;

    const WindowFetcher& windows_;
    Tensor part_;
    std::vector<Tensor> patches_;  // By wanted patch, and undefined for what is just `part_`.
  };

  /// Neither spec is `Partial`. Unless its footprint is a whole piece, a dimension is sharded by
  /// the same axes in both.
  WindowFetcher(ShardSpec input, ShardSpec result, std::vector<ReceptiveField> receptive_fields,
                Edge edge = {});

  /// Collective. `part` is this rank's, of the input.
  FetchedWindow fetch(const Tensor& part) const;
  /// The adjoint: this rank's part of the sum of what `fn` adds on all ranks. Collective.
  Tensor sum(DType dtype, absl::FunctionRef<void(const FetchedWindow&)> fn) const;

  /// Tiles stay in a CPU's cache if an index, whole pieces apart, has so many `bytes` to work on.
  /// They have `least` indices if they can.
  void for_each_tile(int64_t bytes, int64_t least, absl::FunctionRef<void(const Tile&)> fn) const;

 private:
  Box positions_for(const Box& results) const;
  Box home_of(const Box& results) const;
  Shape tile_shape(int64_t most) const;

  ShardSpec input_;
  ShardSpec result_;
  std::vector<ReceptiveField> receptive_fields_;
  Edge edge_;
  Box own_;  // Of the input.
  WindowPlan plan_;
};

/// Copies a tile into a box of a rank's part, past the cache if the part would not stay there.
void store_tile(const Tensor& part, const Box& box, const Tensor& values);

}  // namespace shardtensor::internal
