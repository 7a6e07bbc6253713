#pragma once

// These functions choose the layouts that an operator runs under. They run inside an
// `OperatorCall`.

#include <absl/functional/function_ref.h>

#include <memory>
#include <optional>
#include <span>
#include <vector>

#include "shardtensor/core/shard_tensor.h"
#include "shardtensor/mesh/layout.h"
#include "shardtensor/planner/sharding_rule.h"

namespace shardtensor::internal {

/// Says which layout one tensor must have while an operator runs.
struct SolvedLayout {
  /// Returns the spec, on the mesh of the operator's `inputs`.
  ShardSpec spec(std::span<const ShardTensor> inputs) const {
    return same_as >= 0 ? inputs[same_as].spec() : ShardSpec(inputs[0].mesh(), layout);
  }

  /// This is the index of an input that has this very layout, or -1. An input that can stay as it
  /// is names itself.
  int same_as;
  std::shared_ptr<const Layout> layout;
  /// If every rank holds its new part of an input already, this is where it lies in the old one.
  std::optional<Box> within_part;
};

/// This has one entry for each input, and a last one for the output.
using SolvedLayouts = std::vector<SolvedLayout>;

/// Returns the specs that `solve` gives. `solve` is called only if this thread has not recently
/// seen `rule_key` with the same layouts of the `inputs`, which are on one mesh. The result is
/// valid until the next call, unless it is copied.
const std::shared_ptr<const SolvedLayouts>& cached_layouts(
    uint64_t rule_key, std::span<const ShardTensor> inputs,
    absl::FunctionRef<std::vector<ShardSpec>()> solve);

/// Returns the specs that the solver picks for the inputs of `rule` and, last, for its output. It
/// uses no cache, and throws if the inputs do not suit the rule.
std::vector<ShardSpec> solve_rule(const ShardingRule& rule, std::span<const ShardTensor> inputs);

/// Returns what `solve_rule` does, through the cache.
std::vector<ShardSpec> solved_specs(const ShardingRule& rule, std::span<const ShardTensor> inputs);

/// Returns the cheapest spec for an elementwise function of the operands. It is `Partial` only if
/// `is_linear` is set and all the operands are `Partial`.
ShardSpec common_spec(std::span<const ShardTensor> operands, bool is_linear = false);

/// Returns the cheapest spec for the value of `x` that is not `Partial`.
inline ShardSpec resolved_spec(const ShardTensor& x) { return common_spec({&x, 1}); }

}  // namespace shardtensor::internal
