#pragma once

// This file serves operators whose results each depend on a window of an input. The result is
// partitioned first, and each rank fetches the box of the input that its part needs. Its own cells
// stay where they are, and it works through tiles, so no padded copy of a shard is ever made.

#include <functional>
#include <vector>

#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/planner/routes/window_plan.h"

namespace shardtensor::internal {

/// Says how one dimension of a result depends on the same one of an input.
struct ReceptiveField {
  /// Each result needs the input at its own index.
  static ReceptiveField alike() { return {}; }
  /// Each result needs all of the rank's piece of the input.
  static ReceptiveField whole_piece() { return {nullptr, true}; }

  /// Returns the input positions that a non-empty range of results needs. They include those that
  /// any part of the range needs.
  std::function<Range(Range results)> positions_for = nullptr;
  bool is_whole_piece = false;
  /// The most results that a tile has along the dimension.
  int64_t longest = INT64_MAX;
};

/// Fetches the windows of an input. It runs inside an `OperatorCall`, and heeds `no_communication`.
class WindowFetcher {
 public:
  /// A box of this rank's part of the result.
  struct Tile {
    Box local;
    Box global;
    /// The positions of the input that the tile needs.
    Box positions;
  };

  /// The box of the input that this rank's tiles need, in pieces.
  class FetchedWindow {
   public:
    /// Returns a view of the rank's shard if that has all the positions, and otherwise a copy.
    Tensor read(const Box& positions) const;
    /// This is the adjoint of `read`. It is called once for each tile, in their order.
    void add(const Tile& tile, const Tensor& terms) const;

   private:
    friend class WindowFetcher;

    FetchedWindow(const WindowFetcher& windows, const Tensor& part);
    template <typename Fn>
    void for_each_overlap(const Box& positions, const Tensor& other, Fn fn) const;
    void exchange(bool is_adjoint) const;

    const WindowFetcher& windows_;
    Tensor part_;
    std::vector<Tensor> patches_;  // These hold the plan's patches.
  };

  /// Neither spec is `Partial`. Unless its receptive field is a whole piece, a dimension is sharded
  /// by the same axes in both.
  WindowFetcher(ShardSpec input, ShardSpec result, std::vector<ReceptiveField> receptive_fields,
                Edge edge = {});

  /// Fetches what this rank's shard `part` of the input lacks. Collective.
  FetchedWindow fetch(const Tensor& part) const;
  /// Returns this rank's shard of the sum of what `fn` adds on all ranks, which is the adjoint of
  /// `fetch`. Collective.
  Tensor sum(DType dtype, absl::FunctionRef<void(const FetchedWindow&)> fn) const;

  /// Calls `fn` on tiles that stay in a CPU's cache if each index takes so many `bytes`. Dimensions
  /// that need whole pieces do not count as indices. A tile has `least` indices if it can.
  void for_each_tile(int64_t bytes, int64_t least, absl::FunctionRef<void(const Tile&)> fn) const;

 private:
  Box positions_for(const Box& results) const;
  Box home_of(const Box& results) const;
  Shape tile_shape(int64_t most) const;

  ShardSpec input_;
  ShardSpec result_;
  std::vector<ReceptiveField> receptive_fields_;
  Edge edge_;
  Box own_;  // This is the box of the rank's shard of the input.
  WindowPlan plan_;
};

/// Copies a tile into a box of a rank's part, past the cache if the part would not stay there.
void store_tile(const Tensor& part, const Box& box, const Tensor& values);

}  // namespace shardtensor::internal
