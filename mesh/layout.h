#pragma once

#include <absl/functional/function_ref.h>

#include <array>
#include <cstdint>
#include <cstring>
#include <span>
#include <string>
#include <vector>

#include "shardtensor/base/box.h"
#include "shardtensor/base/util/fingerprint.h"
#include "shardtensor/mesh/cut_points.h"
#include "shardtensor/mesh/cuts.h"
#include "shardtensor/mesh/placement.h"
#include "shardtensor/mesh/topology.h"

namespace shardtensor::internal {

/// Says which rank holds which box of a tensor. It is immutable, and complete when made.
///
/// The axes that shard a dimension, leftmost outermost, cut it into *pieces*. A dimension that no
/// axis shards is one piece.
class Layout {
 public:
  /// In the pattern of `for_each_holder`, this matches any position along an axis.
  static constexpr int64_t kAny = -1;

  /// Throws an error that names `operation` if the arguments do not fit together.
  Layout(const char* operation, MeshTopology topology, const Shape& shape,
         std::vector<Placement> placements, const Cuts& cuts = {});

  /// Returns the layout in which one rank holds the whole tensor.
  static Layout on_one_rank(int rank, const Shape& shape);

  /// Returns this layout with other placements. A dimension keeps its cuts if the same axes shard
  /// it, and otherwise gets the default cuts.
  Layout with_placements(const char* operation, std::vector<Placement> placements) const;

  const MeshTopology& topology() const { return topology_; }
  const Shape& shape() const { return shape_; }
  int ndim() const { return shape_.size(); }
  /// Returns the placements, in which no dimension is negative.
  const std::vector<Placement>& placements() const { return placements_; }
  const Fingerprint& fingerprint() const { return fingerprint_; }
  uint64_t hash() const { return fingerprint_.whole; }

  CutPoints cut_points(int dim) const {
    return rules_[dim] == Rule::kListed ? CutPoints(&points_[first_point_[dim]], pieces_[dim])
                                        : cut_by(rules_[dim], dim);
  }
  int64_t pieces(int dim) const { return pieces_[dim]; }
  std::vector<int64_t> piece_lengths(int dim) const;
  /// Returns the piece that holds `index`, which has to be within the dimension.
  int64_t piece_holding(int dim, int64_t index) const;
  int64_t piece_at(int dim, const Coordinate& coordinate) const;
  /// Moves `coordinate`, along the axes that shard `dim`, to where `piece` is.
  void move_to_piece(int dim, int64_t piece, Coordinate& coordinate) const;

  Box box_at(const Coordinate& coordinate) const;

  /// Calls `fn(coordinate, overlap)`, in row-major order, for each coordinate that matches
  /// `pattern` and holds some of `box`. It spends no time on the other coordinates.
  void for_each_holder(const Box& box, const Coordinate& pattern,
                       absl::FunctionRef<void(const Coordinate&, const Box&)> fn) const;

  friend bool operator==(const Layout& a, const Layout& b) {
    return a.hash() == b.hash() && a.topology_ == b.topology_ && a.shape_ == b.shape_ &&
           a.placements_ == b.placements_ && a.points_ == b.points_ &&
           std::memcmp(&a.rules_, &b.rules_, sizeof a.rules_) == 0;
  }

 private:
  /// How a dimension's cuts are stored. A dimension that several axes shard has a list only if no
  /// rule gives its cuts, so that a layout's size follows the sum of the axes' lengths rather than
  /// their product.
  enum class Rule : uint8_t { kListed, kDefault, kBalanced };

  Layout(const char* operation, MeshTopology topology, const Shape& shape,
         std::vector<Placement> placements, const Cuts& cuts, const Layout* earlier);

  bool shards(int axis, int dim) const { return placements_[axis] == Shard(dim); }
  bool has_same_axes(int dim, const Layout& other) const;
  Shape axis_lengths(int dim) const;
  CutPoints cut_by(Rule rule, int dim) const;
  void add_cuts(int dim, Rule rule);
  void add_cuts_as_given(const char* operation, int dim, const std::vector<int64_t>& lengths);

  MeshTopology topology_;
  Shape shape_;
  std::vector<Placement> placements_;
  Shape pieces_;
  std::array<Rule, kMaxDims> rules_ = {};
  std::vector<int64_t> points_;  // The cut points of each listed dimension in turn.
  Shape first_point_;
  Fingerprint fingerprint_;
};

/// Describes the placements and cuts, as in "[Shard(0)], dimension 0 cut 3+3+3+1".
std::string to_string(const Layout& layout);

/// Returns `placements` with no negative dimensions. Throws an error that names `operation` unless
/// they suit a tensor of `ndim` dimensions on `topology`.
std::vector<Placement> checked_placements(const char* operation, const MeshTopology& topology,
                                          int ndim, std::vector<Placement> placements);

}  // namespace shardtensor::internal
