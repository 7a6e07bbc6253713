#include "shardtensor/core/solved_layouts.h"

#include <algorithm>

#include "shardtensor/base/util/lru_cache.h"
#include "shardtensor/core/lineage.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/core/spec_builder.h"
#include "shardtensor/core/tensor_state.h"
#include "shardtensor/planner/sharding/bound_rule.h"
#include "shardtensor/planner/sharding/solver.h"

namespace shardtensor::internal {

namespace {

// The choice depends on sizes, so a program whose sizes keep changing keeps adding entries.
constexpr size_t kMostCachedLayouts = 1024;

SolvedLayouts described(const std::vector<ShardSpec>& specs, std::span<const ShardTensor> inputs) {
  SolvedLayouts layouts;
  for (const ShardSpec& spec : specs) {
    const size_t own = layouts.size();
    const bool is_input = own < inputs.size();
    const auto same = is_input ? inputs.begin() + static_cast<int64_t>(own)
                               : std::ranges::find(inputs, spec, &ShardTensor::spec);
    if (same != inputs.end() && same->spec() == spec) {
      layouts.push_back({static_cast<int>(same - inputs.begin()), nullptr, std::nullopt});
      continue;
    }
    layouts.push_back({-1, std::make_shared<const Layout>(spec.layout()), std::nullopt});
    if (is_input && spec.mesh().is_member() && lies_within(same->spec().layout(), spec.layout()))
      layouts.back().within_part = relative_to(spec.local_box(), same->local_box().offset);
  }
  return layouts;
}

}  // namespace

uint64_t hash_rule(const ShardingRule& rule) {
  Hash hash;
  for (const auto& [letter, op] : rule.reduced_) hash.add(letter).add(op);
  for (const auto& [letter, extent] : rule.extents_) hash.add(-letter).add(extent);
  return hash_of("ShardingRule", rule.inputs_, rule.output_, rule.whole_, rule.linear_,
                 rule.is_linear_in_all_, hash.value());
}

// The cache holds layouts but no specs, which would keep their meshes alive.
const std::shared_ptr<const SolvedLayouts>& cached_layouts(
    uint64_t rule_key, std::span<const ShardTensor> inputs,
    absl::FunctionRef<std::vector<ShardSpec>()> solve) {
  thread_local LruCache<HashKey, std::shared_ptr<const SolvedLayouts>> cache(kMostCachedLayouts);
  const MeshState& mesh = inputs[0].shared_state()->mesh();
  uint64_t key = rule_key + 2 * mesh.world.state().rank() + int{thread_context.defers_sums};
  for (const ShardTensor& input : inputs)
    key = combine_hashes(key, input.shared_state()->layout().hash());
  return cache.get(
      {key}, [&] { return std::make_shared<const SolvedLayouts>(described(solve(), inputs)); });
}

std::vector<ShardSpec> solve_rule(const ShardingRule& rule, std::span<const ShardTensor> inputs) {
  std::vector<const Layout*> layouts;
  layouts.reserve(inputs.size());
  for (const ShardTensor& input : inputs) layouts.push_back(&input.spec().layout());
  const BoundRule bound(rule, layouts);
  if (bound.problem) fail_operands(*bound.problem);
  const Solver solver(bound, layouts, thread_context.defers_sums);
  std::vector<ShardSpec> specs;
  specs.reserve(inputs.size() + 1);
  for (int index = 0; index < std::ssize(inputs); ++index)
    specs.emplace_back(inputs[0].mesh(), solver.input(operation(), index));
  specs.emplace_back(inputs[0].mesh(), solver.output(operation()));
  return specs;
}

std::vector<ShardSpec> solved_specs(const ShardingRule& rule, std::span<const ShardTensor> inputs) {
  const auto& layouts =
      cached_layouts(hash_rule(rule), inputs, [&] { return solve_rule(rule, inputs); });
  std::vector<ShardSpec> specs;
  specs.reserve(layouts->size());
  for (const SolvedLayout& layout : *layouts) specs.push_back(layout.spec(inputs));
  return specs;
}

ShardSpec common_spec(std::span<const ShardTensor> operands, bool is_linear) {
  const ShardSpec& widest = std::ranges::max_element(operands, {}, &ShardTensor::ndim)->spec();
  const auto is_ready = [&](const ShardTensor& x) {
    return x.spec() == widest || (x.ndim() == 0 && !has_partial(x.spec()));
  };
  if (!has_partial(widest) && std::ranges::all_of(operands, is_ready)) return widest;
  const auto solve = [&] {
    ShardingRule rule(std::vector<std::string>(operands.size(), "..."), "...");
    return solve_rule(is_linear ? rule.linear_in_all() : rule, operands);
  };
  return cached_layouts(hash_of("common_spec", is_linear), operands, solve)->back().spec(operands);
}

}  // namespace shardtensor::internal
