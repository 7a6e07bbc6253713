#include "shardtensor/solvers/node_walls.h"

#include <complex>

#include "shardtensor/ops/elementwise.h"
#include "shardtensor/ops/reduce/wide_reductions.h"
#include "shardtensor/ops/shapes.h"
#include "shardtensor/solvers/recorded_map.h"

namespace shardtensor::internal {
namespace {

bool is_node_wall(const Edge& edge) { return is_wall(edge) && edge.centering == Centering::kNode; }

bool is_held_to_zero(const Edge& wall) {
  return wall.kind == Edge::Kind::kDirichlet && wall.values == nullptr &&
         wall.value.to<std::complex<double>>(operation()) == 0.0;
}

double norm_of_nodes(const ShardTensor& nodes) { return wide_norm(nodes, 2).item<double>(); }

// Returns whether the `nodes` on a wall across `dim` have the values of that Dirichlet wall.
bool has_wall_values(const ShardTensor& nodes, int dim, const Edge& wall,
                     const HaloOptions& options) {
  // The program may have rounded the values to float32 on one side only.
  constexpr double kTolerance = 1e-6;
  const bool lacks_dim = wall.values != nullptr && wall.values->ndim() < nodes.ndim();
  ShardTensor error = lacks_dim ? unsqueeze(squeeze(nodes, {dim}) - *wall.values, dim)
                      : wall.values != nullptr ? nodes - *wall.values
                                               : nodes - wall.value;
  // A corner cannot have the values of both its walls.
  for (int other = 0; other < nodes.ndim(); ++other) {
    if (other == dim) continue;
    const Sides<Edge>& edges = options.boundary[other];
    error = slice(error, other, is_node_wall(edges.before) ? 1 : 0,
                  error.shape()[other] - (is_node_wall(edges.after) ? 1 : 0));
  }
  return norm_of_nodes(error) <= kTolerance * norm_of_nodes(nodes);
}

}  // namespace

void check_node_walls(SolverFunction& apply, const VectorSpace& space, const ShardTensor& x,
                      bool has_first_guess) {
  if (!space.has_halo() || !x.mesh().is_member() || x.shape().numel() == 0) return;
  const HaloOptions& options = x.shared_state()->halo->options;
  const ScopedValue is_recording(thread_context.is_recording, false);
  const ScopedValue<TangentLevel*> no_tangents(thread_context.tangent_level, nullptr);
  ShardTensor product;
  for (int dim = 0; dim < x.ndim(); ++dim) {
    for (const bool is_after : {false, true}) {
      const Edge& wall = is_after ? options.boundary[dim].after : options.boundary[dim].before;
      if (!is_node_wall(wall) || (is_held_to_zero(wall) && !has_first_guess)) continue;
      const int64_t index = is_after ? x.shape()[dim] - 1 : 0;
      const bool is_dirichlet = wall.kind == Edge::Kind::kDirichlet;
      if (is_dirichlet && has_wall_values(slice(x, dim, index, index + 1), dim, wall, options))
        continue;
      // A product with random values is 0 only where the matrix has empty rows.
      if (!product.defined()) product = apply(MapSample::argument(space));
      if (norm_of_nodes(slice(product, dim, index, index + 1)) != 0) continue;
      throw_invalid_argument(
          "the wall at the %s of dimension %d has no effect, since apply leaves out the nodes on "
          "it, as a margin does; %s",
          is_after ? "end" : "start", dim,
          is_dirichlet ? "let g have the wall's values on those nodes and 0 elsewhere, solve for "
                         "b - apply(g) with walls of 0, and add g to the solution"
                       : "the nodes on a Neumann wall are unknowns, so let apply compute them");
    }
  }
}

}  // namespace shardtensor::internal
