#include "shardtensor/ops/fft/transposes.h"

#include <algorithm>

#include "shardtensor/mesh/layout.h"

namespace shardtensor::internal {
namespace {

using PendingSteps = std::vector<TransformStep>;

// A step that no simple transpose makes ready counts as this many moves.
constexpr int kMovesOfHardStep = 3;

bool have_same_axes(int dim, const std::vector<Placement>& a, const std::vector<Placement>& b) {
  return std::ranges::equal(
      a, b, [dim](Placement x, Placement y) { return (x == Shard(dim)) == (y == Shard(dim)); });
}

// Returns the placements in which the axes that cut `dim` have another placement.
std::vector<Placement> handed_over(const SpecBuilder& spec, int dim, Placement placement) {
  std::vector<Placement> placements = spec.placements;
  for (int axis = 0; axis < std::ssize(placements); ++axis) {
    if (placements[axis] == Shard(dim) && spec.mesh.shape()[axis] > 1) placements[axis] = placement;
  }
  return placements;
}

// This class searches the sequences of *simple* transposes. Each of those hands the axes of a
// dimension that awaits its step to a whole dimension that has room for them.
class TransposeSearch {
 public:
  struct Way {
    int moves;
    /// These are the placements after the first transpose. They are empty if there is none.
    std::vector<Placement> first = {};
  };

  explicit TransposeSearch(const TransformPlan& plan) : plan_(plan) {}

  Way shortest_from(const SpecBuilder& spec, PendingSteps pending) const {
    take_ready(pending, spec);
    if (pending.empty()) return {moves_to_goal(spec)};
    const std::vector<Transpose> transposes = simple_transposes(spec, pending);
    if (transposes.empty()) return {kMovesOfHardStep * static_cast<int>(pending.size())};
    const auto least = std::ranges::count_if(
        pending, [&](const TransformStep& step) { return spec.pieces(step.dim) > 1; });
    Way best = {INT32_MAX};
    SpecBuilder next = spec;
    for (const Transpose& transpose : transposes) {
      next.placements = handed_over(spec, transpose.from, Shard(transpose.to));
      const int moves = 1 + shortest_from(next, pending).moves;
      if (moves < best.moves) best = {moves, next.placements};
      if (moves == least) break;
    }
    return best;
  }

 private:
  struct Transpose {
    int from;
    int to;
  };

  int moves_to_goal(const SpecBuilder& spec) const {
    int moves = 0;
    for (int axis = 0; plan_.goal && axis < std::ssize(spec.placements); ++axis)
      moves += spec.placements[axis] != plan_.goal->placements()[axis] ? 1 : 0;
    return moves;
  }

  // The axes of a dimension prefer the next transformed dimension, in a circle, and in an inverse
  // transform the one before. So most round trips return to their start even with no history.
  int distance_of(const Transpose& transpose, int ndim) const {
    if (std::ranges::count(plan_.steps, transpose.to, &TransformStep::dim) == 0)
      return ndim + transpose.to;
    const int direction = plan_.steps[0].is_forward() ? 1 : -1;
    const auto ahead = [&](int dim) { return (direction * (dim - transpose.from) + ndim) % ndim; };
    return static_cast<int>(std::ranges::count_if(plan_.steps, [&](const TransformStep& step) {
      return ahead(step.dim) < ahead(transpose.to);
    }));
  }

  // Returns them in the order of preference.
  std::vector<Transpose> simple_transposes(const SpecBuilder& spec,
                                           const PendingSteps& pending) const {
    std::vector<Transpose> transposes;
    for (const TransformStep& step : pending) {
      const int64_t pieces = spec.pieces(step.dim);
      if (pieces == 1 || (step.kind == TransformKind::kToReal && pending.size() > 1)) continue;
      for (const int to : spec.dims_but(step.dim)) {
        const bool has_room =
            spec.shape[to] >= pieces || (plan_.goal && plan_.goal->layout().pieces(to) == pieces);
        if (has_room && spec.pieces(to) == 1) transposes.push_back({step.dim, to});
      }
      if (step.kind == TransformKind::kFromReal) break;
    }
    std::ranges::stable_sort(transposes, {}, [&](const Transpose& transpose) {
      return distance_of(transpose, spec.shape.size());
    });
    return transposes;
  }

  const TransformPlan& plan_;
};

// Returns placements under which `dim` is whole although no simple transpose makes it so, or none.
std::vector<Placement> crowded_transpose(const SpecBuilder& spec, int dim,
                                         const PendingSteps& pending) {
  const int64_t pieces = spec.pieces(dim);
  std::vector<int> others = spec.dims_but(dim);
  std::ranges::stable_partition(others, [&](int other) {
    return std::ranges::count(pending, other, &TransformStep::dim) == 0;
  });
  const std::optional<int> to = spec.best_dim_to_shard(dim, others);
  if (!to && spec.shape[dim] == 1) return handed_over(spec, dim, Replicate());
  if (!to || (spec.shape[dim] >= 4 * pieces * pieces && spec.shape[*to] < pieces)) return {};
  return handed_over(spec, dim, Shard(*to));
}

}  // namespace

std::vector<TransformStep> take_ready(std::vector<TransformStep>& pending,
                                      const SpecBuilder& spec) {
  std::vector<TransformStep> ready;
  std::vector<TransformStep> waiting;
  for (const TransformStep& step : pending) {
    const bool is_held_up = !waiting.empty() && (step.kind == TransformKind::kToReal ||
                                                 waiting[0].kind == TransformKind::kFromReal);
    (is_held_up || spec.pieces(step.dim) > 1 ? waiting : ready).push_back(step);
  }
  pending = std::move(waiting);
  return ready;
}

std::optional<ShardSpec> next_transpose(const ShardSpec& spec, const TransformPlan& plan,
                                        const std::vector<TransformStep>& pending) {
  const SpecBuilder builder(spec);
  std::vector<Placement> placements = TransposeSearch(plan).shortest_from(builder, pending).first;
  if (placements.empty()) placements = crowded_transpose(builder, pending[0].dim, pending);
  if (placements.empty()) return std::nullopt;
  return placed_like(spec, placements, plan.goal);
}

ShardSpec placed_like(const ShardSpec& spec, const std::vector<Placement>& placements,
                      const std::optional<ShardSpec>& goal) {
  SpecBuilder builder(spec);
  builder.placements = placements;
  for (int dim = 0; dim < builder.shape.size(); ++dim) {
    if (have_same_axes(dim, spec.placements(), placements)) continue;
    const int64_t extent = builder.shape[dim];
    const bool fits = goal && goal->shape()[dim] == extent && builder.pieces(dim) > 1 &&
                      have_same_axes(dim, goal->placements(), placements);
    builder.resize(dim, extent, fits ? goal->layout().piece_lengths(dim) : std::vector<int64_t>());
  }
  return builder.spec();
}

}  // namespace shardtensor::internal
