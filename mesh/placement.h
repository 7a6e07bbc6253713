#pragma once

#include <cstdint>
#include <iosfwd>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "shardtensor/base/reduce_op.h"

namespace shardtensor {

/// Says how a tensor is distributed along one axis of a mesh. `Shard`, `Replicate` and `Partial`
/// make one.
class Placement {
 public:
  /// The default placement is `Replicate()`.
  constexpr Placement() = default;

  bool is_shard() const { return kind_ == Kind::kShard; }
  bool is_replicate() const { return kind_ == Kind::kReplicate; }
  bool is_partial() const { return kind_ == Kind::kPartial; }
  /// The dimension of a `Shard`.
  int dim() const { return dim_; }
  /// The reduction of a `Partial`.
  ReduceOp op() const { return op_; }

  friend bool operator==(const Placement&, const Placement&) = default;

 private:
  enum class Kind : uint8_t { kReplicate, kShard, kPartial };

  constexpr Placement(Kind kind, int dim, ReduceOp op) : dim_(dim), kind_(kind), op_(op) {}
  friend constexpr Placement Shard(int dim);
  friend constexpr Placement Partial(ReduceOp op);

  int dim_ = 0;
  Kind kind_ = Kind::kReplicate;
  ReduceOp op_ = ReduceOp::kSum;
};

/// The ranks along the axis hold consecutive pieces of `dim`, which counts from the end if
/// negative.
constexpr Placement Shard(int dim) { return {Placement::Kind::kShard, dim, ReduceOp::kSum}; }

/// The ranks along the axis hold the same values.
constexpr Placement Replicate() { return {}; }

/// The ranks along the axis hold terms, and the tensor is their reduction.
constexpr Placement Partial(ReduceOp op) { return {Placement::Kind::kPartial, 0, op}; }
constexpr Placement Partial() { return Partial(ReduceOp::kSum); }

/// Returns a text such as "Shard(0)" or "[Replicate(), Partial(max)]".
std::string to_string(const Placement& placement);
std::string to_string(const std::vector<Placement>& placements);
std::ostream& operator<<(std::ostream& out, const Placement& placement);
std::ostream& operator<<(std::ostream& out, const std::vector<Placement>& placements);

namespace internal {

/// Reads the short forms S0, S-1, R, P and P(max).
Placement parse_placement(std::string_view text);

uint64_t hash_placements(std::span<const Placement> placements);

/// Returns `placements` with every `Partial` replaced.
std::vector<Placement> replace_partial(std::vector<Placement> placements, Placement replacement);

}  // namespace internal
}  // namespace shardtensor
