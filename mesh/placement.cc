#include "shardtensor/mesh/placement.h"

#include <absl/strings/numbers.h>
#include <absl/strings/str_join.h>

#include <algorithm>
#include <ostream>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/hash.h"

namespace shardtensor {

std::string to_string(const Placement& placement) {
  if (placement.is_shard()) return absl::StrFormat("Shard(%d)", placement.dim());
  if (placement.is_partial()) return absl::StrFormat("Partial(%s)", to_string(placement.op()));
  return "Replicate()";
}

std::string to_string(const std::vector<Placement>& placements) {
  return "[" + absl::StrJoin(placements, ", ", absl::StreamFormatter()) + "]";
}

std::ostream& operator<<(std::ostream& out, const Placement& placement) {
  return out << to_string(placement);
}

std::ostream& operator<<(std::ostream& out, const std::vector<Placement>& placements) {
  return out << to_string(placements);
}

namespace internal {

Placement parse_placement(std::string_view text) {
  if (text == "R") return Replicate();
  if (text == "P") return Partial();
  for (const ReduceOp op : {ReduceOp::kSum, ReduceOp::kProduct, ReduceOp::kMin, ReduceOp::kMax}) {
    if (text == "P(" + to_string(op) + ")") return Partial(op);
  }
  int dim = 0;
  if (text.starts_with('S') && absl::SimpleAtoi(std::string(text.substr(1)), &dim)) {
    return Shard(dim);
  }
  fail_argument("\"%s\" is not a placement; use S0, S1, ..., R, P, P(product), P(min) or P(max)",
                std::string(text));
}

uint64_t hash_placements(std::span<const Placement> placements) {
  Hash hash;
  for (const Placement& placement : placements) {
    hash.add(placement.is_shard()     ? int64_t{placement.dim()} * 8
             : placement.is_partial() ? 1 + static_cast<int>(placement.op())
                                      : 7);
  }
  return hash.value();
}

std::vector<Placement> replace_partial(std::vector<Placement> placements, Placement replacement) {
  std::ranges::replace_if(placements, &Placement::is_partial, replacement);
  return placements;
}

}  // namespace internal
}  // namespace shardtensor
