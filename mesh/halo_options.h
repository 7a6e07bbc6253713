#pragma once

#include <cstdint>
#include <initializer_list>
#include <memory>
#include <utility>
#include <vector>

#include "shardtensor/base/scalar.h"

namespace shardtensor {

class ShardTensor;

/// Says where a grid's values lie along one dimension, and so where its walls are.
enum class Centering : uint8_t {
  /// A wall lies half a spacing beyond the outermost value.
  kCell,
  /// A wall passes through the outermost value.
  kNode,
};

/// A boundary condition, which says what lies beyond one end of a dimension. The functions below
/// make edges, and so do `Dirichlet`, `Neumann` and `OddReflect`, whose edges are *walls*.
struct Edge {
  enum class Kind : uint8_t {
    kConstant,
    kPeriodic,
    kReflect,
    kReplicate,
    kKeep,
    kDirichlet,
    kNeumann,
  };

  Kind kind = Kind::kConstant;
  Scalar value = {};  ///< The value of a constant edge, or the number that a wall is held to.
  // The remaining members are only for walls.
  Centering centering = Centering::kCell;
  double spacing = 0;
  /// If this is set, the wall is held to these values in place of the number.
  std::shared_ptr<const ShardTensor> values = nullptr;
};

/// Fills the ghost cells with one value: `v v | a b c | v v`.
inline Edge Constant(Scalar value = 0) { return {Edge::Kind::kConstant, value}; }
/// Wraps around to the other end: `b c | a b c | a b`.
inline Edge Periodic() { return {Edge::Kind::kPeriodic}; }
/// Mirrors the cells about the outermost one: `c b | a b c | b a`.
inline Edge Reflect() { return {Edge::Kind::kReflect}; }
/// Repeats the outermost cell: `a a | a b c | c c`.
inline Edge ReplicateEdge() { return {Edge::Kind::kReplicate}; }
/// Makes exchanges leave the ghost cells as they are, for a program that sets its own boundary
/// conditions: `? ? | a b c | ? ?`.
inline Edge Keep() { return {Edge::Kind::kKeep}; }

/// A setting for the two ends of a dimension: one value for both, or `{before, after}`.
template <typename T>
struct Sides {
  Sides() = default;
  Sides(const T& both) : before(both), after(both) {}  // NOLINT(google-explicit-constructor)
  Sides(T low, T high) : before(std::move(low)), after(std::move(high)) {}

  T before = {};
  T after = {};
};

/// One `Sides` setting for each dimension, made from braces or from a vector.
template <typename T>
struct PerDimension : std::vector<Sides<T>> {
  PerDimension() = default;
  PerDimension(std::initializer_list<Sides<T>> values) : std::vector<Sides<T>>(values) {}
  template <typename U>
  PerDimension(const std::vector<U>& values)  // NOLINT(google-explicit-constructor)
      : std::vector<Sides<T>>(values.begin(), values.end()) {}
};

struct HaloOptions {
  /// The number of ghost cells in each dimension. They may reach past the next rank, or all the way
  /// round.
  PerDimension<int64_t> width = {};
  /// The boundary condition of each dimension. If this is empty, `with_halo` uses `Constant(0)` and
  /// `from_local_with_halo` uses `Keep()`. Where constants meet, the later dimension's wins, as in
  /// `numpy.pad`. A constant wins over a wall. A cell beyond a `Keep()` edge is kept, whatever
  /// other edge it is beyond.
  PerDimension<Edge> boundary = {};
  /// Whether to fill cells that are ghosts along several dimensions at once.
  bool corners = true;
};

}  // namespace shardtensor
