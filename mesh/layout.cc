#include "shardtensor/mesh/layout.h"

#include <absl/strings/str_join.h>

#include <algorithm>
#include <optional>
#include <utility>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/hash.h"

namespace shardtensor::internal {
namespace {

// Finds the holders of a box by descending through the axes, and narrowing each dimension's range
// of pieces.
struct HolderSearch {
  void descend(int axis) {
    if (axis == coordinate.size()) {
      const Box overlap = intersect(box, layout.box_at(coordinate));
      if (!overlap.empty()) fn(coordinate, overlap);
      return;
    }
    const Placement placement = layout.placements()[axis];
    const int64_t length = layout.topology().shape()[axis];
    int64_t low = pattern[axis] == Layout::kAny ? 0 : pattern[axis];
    int64_t high = pattern[axis] == Layout::kAny ? length - 1 : pattern[axis];
    if (!placement.is_shard()) {
      for (coordinate[axis] = low; coordinate[axis] <= high; ++coordinate[axis]) descend(axis + 1);
      return;
    }
    const int dim = placement.dim();
    const int64_t outer_base = base[dim];
    const int64_t step = span[dim] /= length;
    low = std::max(low, (first_piece[dim] - outer_base) / step);
    high = std::min(high, (last_piece[dim] - outer_base) / step);
    for (coordinate[axis] = low; coordinate[axis] <= high; ++coordinate[axis]) {
      base[dim] = outer_base + coordinate[axis] * step;
      descend(axis + 1);
    }
    base[dim] = outer_base;
    span[dim] *= length;
  }

  const Layout& layout;
  const Box& box;
  const Coordinate& pattern;
  absl::FunctionRef<void(const Coordinate&, const Box&)> fn;
  Coordinate coordinate = pattern;
  // In each dimension, `box` touches the pieces from `first_piece` to `last_piece`. The coordinates
  // chosen so far leave `span` pieces, starting at `base`.
  Shape first_piece = {};
  Shape last_piece = {};
  Shape base = {};
  Shape span = {};
};

// Returns a text such as "3+3+1", with long runs written as in "64*16+5".
std::string sum_text(const std::vector<int64_t>& lengths) {
  std::vector<std::string> terms;
  for (auto first = lengths.begin(); first != lengths.end();) {
    const auto last =
        std::find_if(first, lengths.end(), [&](int64_t length) { return length != *first; });
    if (last - first > 4) {
      terms.push_back(absl::StrFormat("%d*%d", last - first, *first));
    } else {
      terms.insert(terms.end(), last - first, std::to_string(*first));
    }
    first = last;
  }
  return absl::StrJoin(terms, "+");
}

}  // namespace

std::string to_string(const Layout& layout) {
  std::string text = to_string(layout.placements());
  for (int dim = 0; dim < layout.ndim(); ++dim) {
    if (layout.pieces(dim) == 1) continue;
    absl::StrAppendFormat(&text, ", dimension %d cut %s", dim, sum_text(layout.piece_lengths(dim)));
  }
  return text;
}

std::vector<Placement> checked_placements(const char* operation, const MeshTopology& topology,
                                          int ndim, std::vector<Placement> placements) {
  if (std::ssize(placements) != topology.axes()) {
    fail_argument("%s: got %d placements, %s, but the %s mesh needs %d; pass one per mesh axis",
                  operation, placements.size(), to_string(placements), grid_text(topology.shape()),
                  topology.axes());
  }
  std::optional<Placement> partial;
  for (Placement& placement : placements) {
    if (placement.is_shard()) placement = Shard(normalize_dim(operation, placement.dim(), ndim));
    if (!placement.is_partial()) continue;
    if (partial && *partial != placement) {
      fail_argument(
          "%s: the value of %s would depend on the order of its reductions; give all "
          "Partial axes the same one",
          operation, to_string(placements));
    }
    partial = placement;
  }
  return placements;
}

Layout::Layout(const char* operation, MeshTopology topology, const Shape& shape,
               std::vector<Placement> placements, const Cuts& cuts)
    : Layout(operation, std::move(topology), shape, std::move(placements), cuts, nullptr) {}

Layout::Layout(const char* operation, MeshTopology topology, const Shape& shape,
               std::vector<Placement> placements, const Cuts& cuts, const Layout* earlier)
    : topology_(std::move(topology)),
      shape_(shape),
      placements_(checked_placements(operation, topology_, shape.size(), std::move(placements))) {
  check_shape(operation, shape);
  const auto& lengths = cuts.lengths();
  if (!lengths.empty() && std::ssize(lengths) != ndim()) {
    fail_argument(
        "%s: got cuts for %d dimensions, but shape %s has %d; pass one list of piece "
        "lengths per dimension, empty for the default",
        operation, lengths.size(), to_string(shape), ndim());
  }
  points_.reserve(2 * ndim() + (topology_.axes() == 1 ? topology_.size() : 0));
  Hash of_rules;
  for (int dim = 0; dim < ndim(); ++dim) {
    pieces_.push_back(axis_lengths(dim).numel());
    first_point_.push_back(std::ssize(points_));
    const bool inherits = earlier != nullptr && has_same_axes(dim, *earlier);
    if (inherits && earlier->rules_[dim] != Rule::kListed) {
      rules_[dim] = earlier->rules_[dim];
    } else if (inherits) {
      const auto first = earlier->points_.begin() + earlier->first_point_[dim];
      points_.insert(points_.end(), first, first + pieces(dim) + 1);
    } else if (!lengths.empty() && !lengths[dim].empty()) {
      add_cuts_as_given(operation, dim, lengths[dim]);
    } else {
      add_cuts(dim, cuts.is_balanced() ? Rule::kBalanced : Rule::kDefault);
    }
    if (rules_[dim] != Rule::kListed) of_rules.add(dim).add(rules_[dim]).add(shape_[dim]);
  }
  const uint64_t of_placements = hash_placements(placements_);
  const uint64_t of_cuts = of_rules.add_all(points_).value();
  fingerprint_ = {static_cast<uint32_t>(Hash().add_all(shape_).value()),
                  static_cast<uint16_t>(of_placements), static_cast<uint16_t>(of_cuts),
                  Hash().add(topology_.hash()).add(of_placements).add(of_cuts).value()};
}

Layout Layout::on_one_rank(int rank, const Shape& shape) {
  return {"Layout", MeshTopology({1}, {rank}), shape, {Replicate()}};
}

Layout Layout::with_placements(const char* operation, std::vector<Placement> placements) const {
  return {operation, topology_, shape_, std::move(placements), {}, this};
}

bool Layout::has_same_axes(int dim, const Layout& other) const {
  for (int axis = 0; axis < topology_.axes(); ++axis) {
    if (topology_.shape()[axis] > 1 && shards(axis, dim) != other.shards(axis, dim)) return false;
  }
  return true;
}

// Returns the lengths of the axes of more than one rank that shard `dim`.
Shape Layout::axis_lengths(int dim) const {
  Shape lengths;
  for (int axis = 0; axis < topology_.axes(); ++axis) {
    if (shards(axis, dim) && topology_.shape()[axis] > 1)
      lengths.push_back(topology_.shape()[axis]);
  }
  return lengths;
}

CutPoints Layout::cut_by(Rule rule, int dim) const {
  return rule == Rule::kBalanced ? CutPoints::balanced(shape_[dim], pieces(dim))
                                 : CutPoints::by_default(shape_[dim], axis_lengths(dim));
}

// Equal cuts are stored alike, however they were asked for.
void Layout::add_cuts(int dim, Rule rule) {
  if (pieces(dim) == 1) {
    points_.insert(points_.end(), {0, shape_[dim]});
    return;
  }
  const CutPoints points = cut_by(rule, dim);
  if (axis_lengths(dim).size() == 1) {
    for (int64_t index = 0; index <= pieces(dim); ++index) points_.push_back(points[index]);
    return;
  }
  const bool is_default = rule == Rule::kDefault || shape_[dim] % pieces(dim) == 0 ||
                          points == cut_by(Rule::kDefault, dim);
  rules_[dim] = is_default ? Rule::kDefault : rule;
}

void Layout::add_cuts_as_given(const char* operation, int dim,
                               const std::vector<int64_t>& lengths) {
  bool fits = std::ssize(lengths) == pieces(dim);
  points_.push_back(0);
  for (size_t piece = 0; fits && piece < lengths.size(); ++piece) {
    fits = lengths[piece] >= 0 && lengths[piece] <= shape_[dim] - points_.back();
    if (fits) points_.push_back(points_.back() + lengths[piece]);
  }
  if (!fits || points_.back() != shape_[dim]) {
    fail_argument(
        "%s: cuts [%s] do not fit dimension %d of shape %s under %s; give %d piece "
        "lengths, each 0 or more, that add up to %d",
        operation, absl::StrJoin(lengths, ", "), dim, to_string(shape_), to_string(placements_),
        pieces(dim), shape_[dim]);
  }
  if (axis_lengths(dim).size() < 2) return;
  for (const Rule rule : {Rule::kDefault, Rule::kBalanced}) {
    if (cut_points(dim) != cut_by(rule, dim)) continue;
    rules_[dim] = rule;
    return points_.resize(first_point_[dim]);
  }
}

std::vector<int64_t> Layout::piece_lengths(int dim) const {
  const CutPoints points = cut_points(dim);
  std::vector<int64_t> lengths(pieces(dim));
  for (size_t piece = 0; piece < lengths.size(); ++piece) {
    lengths[piece] = points[piece + 1] - points[piece];
  }
  return lengths;
}

int64_t Layout::piece_holding(int dim, int64_t index) const {
  return cut_points(dim).piece_ending_after(index);
}

int64_t Layout::piece_at(int dim, const Coordinate& coordinate) const {
  int64_t piece = 0;
  for (int axis = 0; axis < topology_.axes(); ++axis) {
    if (shards(axis, dim)) piece = piece * topology_.shape()[axis] + coordinate[axis];
  }
  return piece;
}

void Layout::move_to_piece(int dim, int64_t piece, Coordinate& coordinate) const {
  for (int axis = topology_.axes() - 1; axis >= 0; --axis) {
    if (!shards(axis, dim)) continue;
    coordinate[axis] = piece % topology_.shape()[axis];
    piece /= topology_.shape()[axis];
  }
}

Box Layout::box_at(const Coordinate& coordinate) const {
  Box box = {shape_, shape_};
  for (int dim = 0; dim < ndim(); ++dim) {
    const CutPoints points = cut_points(dim);
    const int64_t piece = piece_at(dim, coordinate);
    box.offset[dim] = points[piece];
    box.shape[dim] = points[piece + 1] - box.offset[dim];
  }
  return box;
}

void Layout::for_each_holder(const Box& box, const Coordinate& pattern,
                             absl::FunctionRef<void(const Coordinate&, const Box&)> fn) const {
  if (box.empty()) return;
  HolderSearch search = {*this, box, pattern, fn};
  for (int dim = 0; dim < ndim(); ++dim) {
    search.first_piece.push_back(piece_holding(dim, box.offset[dim]));
    search.last_piece.push_back(piece_holding(dim, box.offset[dim] + box.shape[dim] - 1));
    search.base.push_back(0);
    search.span.push_back(pieces(dim));
  }
  search.descend(0);
}

}  // namespace shardtensor::internal
