#include "shardtensor/planner/sharding/solver.h"

#include <absl/container/inlined_vector.h>

#include <algorithm>

#include "shardtensor/planner/sharding/dim_choice.h"

namespace shardtensor::internal {
namespace {

// Up to this many elements, a sum reaches all ranks in the one round that it takes to reach one.
constexpr double kSmallSum = 8192;

bool starts_with(const std::vector<int>& axes, const std::vector<int>& prefix) {
  return prefix.size() <= axes.size() && std::equal(prefix.begin(), prefix.end(), axes.begin());
}

// Returns how many elements one line of ranks along `axis` holds.
double elements_along(const Layout& layout, int axis) {
  auto elements = static_cast<double>(layout.shape().numel());
  for (int other = 0; other < layout.topology().axes(); ++other) {
    if (other != axis && layout.placements()[other].is_shard())
      elements /= static_cast<double>(layout.topology().shape()[other]);
  }
  return elements;
}

}  // namespace

std::vector<int> cutting_axes(const Layout& layout, int dim) {
  std::vector<int> axes;
  for (int axis = 0; axis < layout.topology().axes(); ++axis) {
    if (layout.placements()[axis] == Shard(dim) && layout.topology().shape()[axis] > 1)
      axes.push_back(axis);
  }
  return axes;
}

bool lies_within(const Layout& source, const Layout& target) {
  if (source.topology() != target.topology()) return false;
  for (int axis = 0; axis < source.topology().axes(); ++axis) {
    const Placement from = source.placements()[axis];
    const Placement to = target.placements()[axis];
    if (from != to && source.topology().shape()[axis] > 1 && (from.is_partial() || to.is_partial()))
      return false;
  }
  for (int dim = 0; dim < source.ndim(); ++dim) {
    if (source.pieces(dim) == 1) continue;
    if (!starts_with(cutting_axes(target, dim), cutting_axes(source, dim))) return false;
    const int64_t finer = target.pieces(dim) / source.pieces(dim);
    for (int64_t piece = 0; piece < source.pieces(dim); ++piece) {
      if (source.cut_points(dim)[piece] != target.cut_points(dim)[piece * finer]) return false;
    }
  }
  return true;
}

Solver::Solver(const BoundRule& rule, std::span<const Layout* const> layouts, bool defers_sums)
    : rule_(rule), layouts_(layouts), topology_(layouts[0]->topology()), defers_sums_(defers_sums) {
  for (int axis = 0; axis < topology_.axes(); ++axis) {
    choices_.push_back(
        std::ranges::min(candidates(axis), {}, [&](Choice choice) { return cost(axis, choice); }));
  }
  for (int factor = 0; factor < std::ssize(rule.factors); ++factor)
    cuts_.push_back(cuts_of(factor));
}

// Returns the choices for an axis in order of preference, which breaks ties in cost.
std::vector<Solver::Choice> Solver::candidates(int axis) const {
  std::vector<Choice> choices;
  bool has_to_move = false;
  for (size_t input = 0; input < layouts_.size(); ++input) {
    const Placement placement = layouts_[input]->placements()[axis];
    const int factor =
        placement.is_shard() ? rule_.inputs[input][placement.dim()] : BoundRule::kBroadcast;
    if (factor != BoundRule::kBroadcast && !rule_.factors[factor].is_whole) {
      choices.push_back({factor});
    } else if (!placement.is_replicate()) {
      has_to_move = true;
    }
  }
  for (const std::vector<int>& set : rule_.linear_sets) {
    const auto is_pending = [&](int input) {
      return layouts_[input]->placements()[axis] == Partial();
    };
    if (std::ranges::all_of(set, is_pending)) choices.push_back({.terms = &set});
  }
  choices.emplace_back();
  if (const std::optional<int> best = has_to_move ? best_factor_to_cut(axis) : std::nullopt)
    choices.push_back({*best});
  return choices;
}

// Returns the factor of the output that `axis` had best cut, when an input cannot stay as it is.
std::optional<int> Solver::best_factor_to_cut(int axis) const {
  absl::InlinedVector<DimCandidate, kMaxDims> factors;
  for (const int factor : rule_.output) {
    if (rule_.factors[factor].is_whole) continue;
    int64_t pieces = 1;
    for (int other = 0; other < topology_.axes(); ++other) {
      bool cuts = other < axis && choices_[other].factor == factor;
      for (size_t input = 0; other > axis && input < layouts_.size(); ++input) {
        const Placement placement = layouts_[input]->placements()[other];
        cuts = cuts || (placement.is_shard() && rule_.inputs[input][placement.dim()] == factor);
      }
      if (cuts) pieces *= topology_.shape()[other];
    }
    const DimCandidate candidate = {factor, rule_.factors[factor].extent, pieces};
    // Cutting pieces of one index any further would spread no work.
    if (candidate.piece_length() > 1) factors.push_back(candidate);
  }
  return choose_dim_to_shard(factors, topology_.shape()[axis]);
}

// Returns whether an input of the output's own shape meets a tensor that `axis` replicates, as the
// result of a row-parallel layer meets its bias or the residual. The program works on replicas
// there, so shards of the output would only be gathered again.
bool Solver::meets_replicas(int axis, int input) const {
  return rule_.inputs[input] == rule_.output &&
         std::ranges::any_of(layouts_, [&](const Layout* other) {
           return other->placements()[axis].is_replicate() && other->shape().numel() > 1;
         });
}

// Estimates how many elements a choice moves. An axis of one rank is costed as one of two, so that
// placements do not change with the size of the job.
double Solver::cost(int axis, Choice choice) const {
  const double ranks = static_cast<double>(std::max<int64_t>(topology_.shape()[axis], 2));
  double total = 0;
  for (int input = 0; input < std::ssize(layouts_); ++input) {
    const Placement from = layouts_[input]->placements()[axis];
    const Placement to = input_placement(input, choice);
    if (from == to || from.is_replicate()) continue;
    const double elements = elements_along(*layouts_[input], axis);
    if (from.is_shard()) {
      total += to.is_shard() ? elements / ranks : elements;
    } else {
      const bool counts_once =
          to.is_shard() || elements <= kSmallSum || meets_replicas(axis, input);
      total += counts_once ? elements : 2 * elements;
    }
  }
  if (choice.terms == nullptr && (defers_sums_ || choice.factor == BoundRule::kBroadcast ||
                                  !rule_.factors[choice.factor].reduces))
    return total;
  double pending = 1;
  for (const int factor : rule_.output)
    pending *= static_cast<double>(rule_.factors[factor].extent);
  for (int other = 0; other < topology_.axes(); ++other) {
    const auto is_sharded = [&](const Layout* layout) {
      return layout->placements()[other].is_shard();
    };
    if (other != axis && std::ranges::any_of(layouts_, is_sharded))
      pending /= static_cast<double>(topology_.shape()[other]);
  }
  return total + pending;
}

Placement Solver::placement_of(const std::vector<int>& dims, Choice choice) const {
  const auto found = std::ranges::find(dims, choice.factor);
  if (choice.factor == BoundRule::kBroadcast || found == dims.end()) return Replicate();
  return Shard(static_cast<int>(found - dims.begin()));
}

Placement Solver::input_placement(int index, Choice choice) const {
  if (choice.terms != nullptr && std::ranges::count(*choice.terms, index) != 0) return Partial();
  return placement_of(rule_.inputs[index], choice);
}

// Returns the lengths of a factor's pieces. They are those of the largest input in which the same
// axes cut the factor. Failing that, they subdivide those of an input in which the first of the
// axes cut it. Failing that too, the result is empty, which means the default cuts.
std::vector<int64_t> Solver::cuts_of(int factor) const {
  std::vector<int> axes;
  int64_t pieces = 1;
  for (int axis = 0; axis < topology_.axes(); ++axis) {
    if (choices_[axis].factor != factor || topology_.shape()[axis] == 1) continue;
    axes.push_back(axis);
    pieces *= topology_.shape()[axis];
  }
  std::vector<int64_t> coarse;
  std::pair<int64_t, int64_t> best = {1, INT64_MAX};
  for (size_t input = 0; pieces > 1 && input < layouts_.size(); ++input) {
    const Layout& layout = *layouts_[input];
    for (int dim = 0; dim < layout.ndim(); ++dim) {
      const std::pair rank(layout.pieces(dim), layout.shape().numel());
      if (rule_.inputs[input][dim] != factor || rank <= best ||
          !starts_with(axes, cutting_axes(layout, dim)))
        continue;
      best = rank;
      coarse = layout.piece_lengths(dim);
    }
  }
  std::vector<int64_t> lengths;
  for (const int64_t length : coarse) {
    const int64_t parts = pieces / std::ssize(coarse);
    for (int64_t part = 0; part < parts; ++part)
      lengths.push_back(part_of(whole({length}), 0, parts, part).shape[0]);
  }
  return lengths;
}

Layout Solver::layout_of(const char* operation, const std::vector<int>& dims,
                         std::vector<Placement> placements) const {
  Shape shape;
  std::vector<std::vector<int64_t>> lengths;
  for (const int factor : dims) {
    shape.push_back(factor == BoundRule::kBroadcast ? 1 : rule_.factors[factor].extent);
    lengths.push_back(factor == BoundRule::kBroadcast ? std::vector<int64_t>() : cuts_[factor]);
  }
  return {operation, topology_, shape, std::move(placements), std::move(lengths)};
}

Layout Solver::input(const char* operation, int index) const {
  std::vector<Placement> placements;
  placements.reserve(choices_.size());
  for (const Choice choice : choices_) placements.push_back(input_placement(index, choice));
  return layout_of(operation, rule_.inputs[index], std::move(placements));
}

Layout Solver::output(const char* operation) const {
  std::vector<Placement> placements;
  for (const Choice choice : choices_) {
    const bool reduces =
        choice.factor != BoundRule::kBroadcast && rule_.factors[choice.factor].reduces;
    placements.push_back(reduces || choice.terms != nullptr ? Partial(rule_.reduction)
                                                            : placement_of(rule_.output, choice));
  }
  return layout_of(operation, rule_.output, std::move(placements));
}

}  // namespace shardtensor::internal
