#pragma once

// This file holds what halo plans and window plans share. A box of positions that a rank wants is a
// product of one-dimensional runs, so each dimension is planned alone.

#include <vector>

#include "shardtensor/base/comm_plan.h"
#include "shardtensor/mesh/halo_options.h"
#include "shardtensor/mesh/layout.h"

namespace shardtensor::internal {

/// A range of positions along one dimension, which may reach beyond its ends.
struct Range {
  int64_t length() const { return end - begin; }

  friend bool operator==(const Range&, const Range&) = default;

  int64_t begin = 0;
  int64_t end = 0;
};

inline Range range_of(const Box& box, int dim) {
  return {box.offset[dim], box.offset[dim] + box.shape[dim]};
}

/// Says where consecutive positions take their values: from the index `source` on, moving by
/// `step`, for `length` cells at most.
struct Image {
  int64_t source;
  int64_t step;
  int64_t length;
};

inline bool is_wall(const Edge& edge) {
  return edge.kind == Edge::Kind::kDirichlet || edge.kind == Edge::Kind::kNeumann;
}

inline bool repeats_nothing(const Edge& edge) {
  return edge.kind == Edge::Kind::kConstant || edge.kind == Edge::Kind::kKeep;
}

/// Returns `range` without the positions beyond edges that repeat no cells.
Range repeated_part(Range range, int64_t extent, const Sides<Edge>& edges);

/// Returns the image of the positions from `position` on, which may be beyond the dimension. The
/// dimension is not empty, and its edge on that side is of a kind that repeats cells.
Image image_of(int64_t position, int64_t extent, const Sides<Edge>& edges);

/// Says how walls make the value at one position: it is plus or minus that of its image, plus each
/// wall's value times its weight.
struct Mirror {
  Image image;
  bool negates;
  Sides<double> weights;
};

/// Returns whether a position beyond the dimension may be mirrored in a wall.
bool meets_walls(int64_t position, const Sides<Edge>& edges);

/// Mirrors a position that `meets_walls` back and forth until it is inside the dimension. It stops
/// at the last cell before an edge that is no mirror. A node-centred wall needs two cells.
Mirror mirror_of(int64_t position, int64_t extent, const Sides<Edge>& edges);

/// A run of consecutive positions that the piece `receiver` wants from the piece `owner`.
struct Run {
  int64_t receiver;
  int64_t owner;
  int64_t position;
  int64_t length;
  int64_t source;  ///< The global index that `position` takes its value from.
  int64_t step;

  /// Whether the positions are simply the receiver's own cells.
  bool is_in_place() const { return receiver == owner && position == source; }
};

/// Appends the runs that make up `range` for `piece`, except beyond edges that repeat no cells.
void add_runs(const Layout& layout, int dim, int64_t piece, Range range, const Sides<Edge>& edges,
              std::vector<Run>& runs);

/// The box that one run in each dimension forms. Indices are global.
struct RunBlock {
  Coordinate receiver;
  Coordinate owner;
  Box positions;
  ArrayCells cells;
  /// How many of its runs are not in place.
  int foreign_dims;
};

/// Returns the cells of a block within the array 0, whose first cell has the global index `origin`.
inline ArrayCells cells_from(const RunBlock& block, const Shape& origin) {
  return {0, relative_to(block.cells.box, origin), block.cells.steps};
}

/// Returns how many ranks lie around one, if the dimensions that have several pieces and that
/// `reaches_out` accepts each add a neighbour on both sides.
int most_neighbors(const Layout& layout, absl::FunctionRef<bool(int dim)> reaches_out);

/// Calls `fn` on each combination of runs, for ranks at `place` on the axes that shard nothing.
/// Both ends of a message see the combinations between them in the same order.
void for_each_block(const Layout& layout, const std::vector<std::vector<Run>>& runs,
                    const Coordinate& place, absl::FunctionRef<void(const RunBlock&)> fn);

}  // namespace shardtensor::internal
