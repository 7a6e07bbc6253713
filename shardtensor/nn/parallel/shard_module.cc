// This file matches rules against the names of a module's parameters, and shards those.

#include <absl/strings/str_join.h>

#include <algorithm>
#include <map>
#include <string_view>
#include <utility>

#include "shardtensor/base/util/fail.h"
#include "shardtensor/core/graph.h"
#include "shardtensor/core/redistribution.h"
#include "shardtensor/nn/embedding.h"
#include "shardtensor/nn/layers.h"
#include "shardtensor/nn/multihead_attention.h"
#include "shardtensor/nn/parallel/parameter_layouts.h"
#include "shardtensor/nn/registration.h"
#include "shardtensor/nn/sharding.h"

namespace shardtensor::nn {

using namespace internal;

namespace {

constexpr const char* kShardModule = "shard_module";

bool matches_pattern(std::string_view pattern, std::string_view name) {
  const size_t star = pattern.find('*');
  if (star == std::string_view::npos) return name == pattern;
  if (!name.starts_with(pattern.substr(0, star))) return false;
  name.remove_prefix(star);
  const bool spans_dots = pattern.substr(star).starts_with("**");
  const size_t most = spans_dots ? name.size() : std::min(name.find('.'), name.size());
  for (size_t taken = 0; taken <= most; ++taken) {
    if (matches_pattern(pattern.substr(star + (spans_dots ? 2 : 1)), name.substr(taken)))
      return true;
  }
  return false;
}

struct NamedModule {
  std::string name;
  Module* module = nullptr;
};

// Describes one of the places in which a parameter is registered.
struct ParameterPlace {
  NamedTensor parameter;
  NamedModule layer;
  NamedModule parent;
};

void list_parameter_places(const NamedModule& layer, const NamedModule& parent,
                           std::vector<ParameterPlace>& places) {
  const auto below = [&](const std::string& name) {
    return layer.name + (layer.name.empty() || name.empty() ? "" : ".") + name;
  };
  for (const Registration& parameter : Registration::parameters_of(*layer.module))
    places.push_back({{below(parameter.name()), parameter.tensor()}, layer, parent});
  for (const auto& [name, child] : layer.module->children())
    list_parameter_places({below(name), child.get()}, layer, places);
}

template <typename... Layers>
bool is_layer_of(const Module* module) {
  return ((dynamic_cast<const Layers*>(module) != nullptr) || ...);
}

bool rule_applies(const ShardRule& rule, const ParameterPlace& place) {
  const auto matches = [&](const std::string& name) { return matches_pattern(rule.pattern, name); };
  if (rule.kind == ShardRule::Kind::kHeads)
    return is_layer_of<MultiheadAttention>(place.parent.module) && matches(place.parent.name);
  return matches(place.parameter.name) || matches(place.layer.name) ||
         (is_layer_of<FusedLinear>(place.parent.module) && matches(place.parent.name));
}

// Says how a rule cuts one parameter. Without a dimension, the parameter is replicated.
struct ParameterCut {
  friend bool operator==(const ParameterCut&, const ParameterCut&) = default;

  std::string text() const {
    return dim ? absl::StrFormat("cuts dimension %d of it between %d blocks", *dim, blocks)
               : "replicates it";
  }

  std::optional<int> dim = {};
  int64_t blocks = 0;
};

// Returns the rule for one projection of a `MultiheadAttention`.
ShardRule rule_for_projection(const ShardRule& rule, const ParameterPlace& place) {
  const auto& attention = dynamic_cast<const MultiheadAttention&>(*place.parent.module);
  const auto& key = dynamic_cast<const Linear&>(*attention.children()[1].second);
  const ShardRuleOptions options = {.blocks = key.weight().shape()[0] / attention.head_width()};
  return place.layer.module == attention.children()[3].second.get()
             ? row_parallel(rule.pattern, options)
             : column_parallel(rule.pattern, options);
}

std::optional<int> dim_to_cut(const ShardRule& rule, const ParameterPlace& place) {
  const auto& [name, tensor] = place.parameter;
  const int ndim = tensor.ndim();
  if (rule.kind == ShardRule::Kind::kDim) {
    if (rule.dim >= -ndim && rule.dim < ndim) return rule.dim < 0 ? rule.dim + ndim : rule.dim;
    fail_argument(
        "%s: the rule for \"%s\" shards dimension %d, but \"%s\" has the shape %s; choose a "
        "dimension that it has, or narrow the pattern",
        kShardModule, rule.pattern, rule.dim, name, to_string(tensor.shape()));
  }
  const bool cuts_outputs = rule.kind == ShardRule::Kind::kColumns;
  if (ndim < 2) return cuts_outputs && ndim == 1 ? std::optional(0) : std::nullopt;
  const bool is_transposed = rule.options.is_transposed.value_or(
      is_layer_of<TransposedLinear, ConvTranspose, Embedding>(place.layer.module));
  return cuts_outputs == is_transposed ? 1 : 0;
}

ParameterCut cut_by_rule(const ShardRule& rule, const ParameterPlace& place) {
  if (rule.kind == ShardRule::Kind::kHeads)
    return cut_by_rule(rule_for_projection(rule, place), place);
  const std::optional<int> dim = dim_to_cut(rule, place);
  if (!dim) return {};
  const int64_t extent = place.parameter.tensor.shape()[*dim];
  const std::optional<int64_t>& blocks = rule.options.blocks;
  if (blocks && (*blocks < 1 || extent % *blocks != 0)) {
    fail_argument(
        "%s: the rule for \"%s\" asks for %d blocks, but dimension %d of \"%s\" has the extent %d; "
        "give a positive number that divides it",
        kShardModule, rule.pattern, *blocks, *dim, place.parameter.name, extent);
  }
  return {dim, blocks.value_or(extent)};
}

[[noreturn]] void fail_unmatched_rule(const ShardRule& rule,
                                      const std::vector<ParameterPlace>& places) {
  constexpr size_t kMostShown = 12;
  std::vector<std::string> names;
  for (size_t index = 0; index < places.size() && index < kMostShown; ++index)
    names.push_back('"' + places[index].parameter.name + '"');
  fail_argument(
      "%s: the pattern \"%s\" matches no %s; let it match a whole name, with * for one part and ** "
      "for several. The parameters are [%s%s]",
      kShardModule, rule.pattern,
      rule.kind == ShardRule::Kind::kHeads ? "MultiheadAttention"
                                           : "parameter, and no layer that has one of its own",
      absl::StrJoin(names, ", "), places.size() > kMostShown ? ", ..." : "");
}

struct RuledCut {
  ParameterCut cut;
  const ShardRule* rule;
  std::string name;
};

std::map<const TensorState*, RuledCut> cuts_by_rules(Module& module,
                                                     const std::vector<ShardRule>& rules) {
  std::vector<ParameterPlace> places;
  list_parameter_places({"", &module}, {}, places);
  std::map<const TensorState*, RuledCut> cuts;
  for (const ShardRule& rule : rules) {
    bool has_matched = false;
    bool has_cut = false;
    for (const ParameterPlace& place : places) {
      if (!rule_applies(rule, place)) continue;
      has_matched = true;
      const auto& [name, tensor] = place.parameter;
      const RuledCut own = {cut_by_rule(rule, place), &rule, name};
      has_cut = has_cut || own.cut.dim.has_value();
      const RuledCut& first = cuts.try_emplace(tensor.shared_state().get(), own).first->second;
      if (first.cut == own.cut) continue;
      fail_argument(
          "%s: the rules conflict over \"%s\"%s: that for \"%s\" %s, and that for \"%s\" %s; make "
          "them agree, or narrow a pattern",
          kShardModule, name,
          name != first.name ? ", which is tied to \"" + first.name + '"' : std::string(),
          first.rule->pattern, first.cut.text(), rule.pattern, own.cut.text());
    }
    if (!has_matched) fail_unmatched_rule(rule, places);
    if (!has_cut) {
      fail_argument(
          "%s: the rule for \"%s\" shards nothing, since it matches no matrix; remove it, or use "
          "shard_along",
          kShardModule, rule.pattern);
    }
  }
  return cuts;
}

int axis_to_shard_along(const NamedTensor& parameter, const std::string& axis) {
  const DeviceMesh& mesh = parameter.tensor.mesh();
  if (axis.empty() && mesh.shape().size() == 1) return 0;
  const auto found = std::ranges::find(mesh.names(), axis);
  if (found != mesh.names().end()) return static_cast<int>(found - mesh.names().begin());
  fail_argument("%s: \"%s\" is on %s, which has %s; pass the name of one of its axes", kShardModule,
                parameter.name, to_string(mesh),
                axis.empty() ? "several axes" : "no axis \"" + axis + '"');
}

// Returns the spec of a parameter, whose `cut` is null if no rule applies to it.
ShardSpec spec_by_rule(const NamedTensor& parameter, int axis, const ParameterCut* cut,
                       const std::vector<int>& provisional_axes) {
  ShardSpec spec = parameter.tensor.spec();
  for (const int other : provisional_axes) spec = replicated_along(spec, other);
  if (cut != nullptr) spec = replicated_along(spec, axis);
  if (cut != nullptr && cut->dim) {
    if (std::ranges::count(spec.placements(), Shard(*cut->dim)) != 0) {
      fail_argument(
          "%s: \"%s\" is %s, so another axis shards its dimension %d already; call this before "
          "DataParallel, and give each axis a dimension of its own",
          kShardModule, parameter.name, to_string(parameter.tensor), *cut->dim);
    }
    spec = cut_along(spec, axis, *cut->dim, cut->blocks);
  }
  for (const int other : provisional_axes) {
    if (other != axis) spec = sharded_along(spec, other);
  }
  return spec;
}

}  // namespace

ShardRule column_parallel(std::string pattern, const ShardRuleOptions& options) {
  return {.pattern = std::move(pattern), .kind = ShardRule::Kind::kColumns, .options = options};
}

ShardRule row_parallel(std::string pattern, const ShardRuleOptions& options) {
  return {.pattern = std::move(pattern), .kind = ShardRule::Kind::kRows, .options = options};
}

ShardRule head_parallel(std::string pattern) {
  return {.pattern = std::move(pattern), .kind = ShardRule::Kind::kHeads};
}

ShardRule shard_along(std::string pattern, int dim, const ShardRuleOptions& options) {
  return {
      .pattern = std::move(pattern), .kind = ShardRule::Kind::kDim, .dim = dim, .options = options};
}

void shard_module(Module& module, const std::vector<ShardRule>& rules, const std::string& axis) {
  struct ParameterMove {
    NamedTensor parameter;
    int axis;
    ShardSpec spec;
    std::vector<int>* provisional_axes;
  };
  const std::map<const TensorState*, RuledCut> cuts = cuts_by_rules(module, rules);
  ProvisionalAxes provisional = provisional_axes_in(module);
  std::vector<int> no_axes;
  std::vector<ParameterMove> moves;
  for (const NamedTensor& parameter : module.parameters()) {
    const TensorState* state = parameter.tensor.shared_state().get();
    const ParameterCut* cut = cuts.contains(state) ? &cuts.at(state).cut : nullptr;
    std::vector<int>* axes = provisional.try_emplace(state, &no_axes).first->second;
    if (cut == nullptr && axes->empty()) continue;
    const int along = axis_to_shard_along(parameter, axis);
    moves.push_back({parameter, along, spec_by_rule(parameter, along, cut, *axes), axes});
  }
  for (const auto& [parameter, along, spec, axes] : moves) {
    replace_for_good(parameter, redistribute_as(kShardModule, detached(parameter.tensor), spec));
    std::erase(*axes, along);
  }
}

}  // namespace shardtensor::nn
