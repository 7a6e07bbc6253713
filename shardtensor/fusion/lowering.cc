#include "shardtensor/fusion/lowering.h"

#include <algorithm>
#include <map>
#include <set>

namespace shardtensor::internal {
namespace {

class Lowering {
 public:
  using enum Expression::Kind;
  using Sources = std::vector<Load::Source>;

  Lowering(const ExpressionGraph& graph, const Grouping& grouping, const Grouping::Group& group,
           MapTable& maps)
      : graph_(graph), decisions_(grouping.decisions), group_(group), maps_(maps) {}

  LoweredGroup finish() {
    const int identity = maps_.identity(graph_.spec_of(group_.domain).shape());
    for (const ExpressionId result : group_.results) {
      const Expression& expression = graph_[result];
      members_.insert(result);
      if (expression.kind == kReduce) {
        const int terms = value_of(expression.operands[0], identity);
        const DType own = lowered_.program.instructions[terms].dtype;
        const DType wanted = working_dtype(own) == DType::kFloat32 ? DType::kFloat32 : widest(own);
        const int converted =
            own == wanted ? terms : add({Opcode::kCast, wanted, {}, {terms, -1, -1}});
        lowered_.program.outputs.push_back({converted, expression.reduction});
      } else {
        lowered_.program.outputs.push_back({computed(result, identity)});
      }
    }
    lowered_.members.assign(members_.begin(), members_.end());
    return std::move(lowered_);
  }

 private:
  int add(const Instruction& instruction) {
    std::vector<Instruction>& all = lowered_.program.instructions;
    const auto [entry, is_new] =
        instructions_.try_emplace(instruction, static_cast<int>(all.size()));
    if (is_new) all.push_back(instruction);
    return entry->second;
  }

  int load(DType dtype, const Sources& sources) {
    if (sources.size() == 1 && sources[0].expression >= 0 &&
        graph_[sources[0].expression].kind == kNumber && is_everywhere(sources[0].map))
      return computed(sources[0].expression, sources[0].map);
    const auto [entry, is_new] = loads_.try_emplace({dtype, sources}, lowered_.program.inputs);
    if (is_new) {
      lowered_.loads.push_back({sources});
      ++lowered_.program.inputs;
    }
    return add({Opcode::kLoad, dtype, {}, {entry->second, -1, -1}});
  }

  bool is_everywhere(int map) const {
    return maps_[map].count() == graph_.spec_of(group_.domain).shape().numel();
  }

  bool is_in_memory(ExpressionId id) const {
    const Grouping::Decision& decision = decisions_[id];
    return decision.is_loaded ||
           (decision.is_result && decision.level < group_.level && graph_[id].kind == kCompute);
  }

  // Adds the sources of a plain read, which have all the indices of `map`. `complete` holds the
  // sets of indices for which that has been done, since later sources for those would never be
  // chosen.
  void add_sources(ExpressionId id, int map, Sources& sources, std::set<int>& complete) {
    if (maps_[map].count() == 0) return;
    const int reached = maps_.id_of_indices(map);
    for (; !complete.contains(reached); id = graph_[id].operands[1]) {
      if (id == kZeros || decisions_[id].is_loaded || graph_[id].kind == kNumber) {
        sources.push_back({id, map});
        break;
      }
      members_.insert(id);
      add_sources(graph_[id].operands[0], maps_.then(map, graph_.map_of(id)), sources, complete);
    }
    complete.insert(reached);
  }

  int value_of(ExpressionId id, int map) {
    if (is_in_memory(id)) return load(graph_[id].dtype, {{id, map}});
    const auto found = values_.find({id, map});
    return found != values_.end() ? found->second : values_[{id, map}] = computed(id, map);
  }

  int computed(ExpressionId id, int map) {
    const Expression& expression = graph_[id];
    members_.insert(id);
    if (expression.kind == kNumber) {
      const auto [entry, is_new] = numbers_.try_emplace(id, lowered_.program.numbers);
      if (is_new) {
        lowered_.numbers.push_back(id);
        ++lowered_.program.numbers;
      }
      return add({Opcode::kNumber, expression.dtype, {}, {entry->second, -1, -1}});
    }
    if (expression.kind == kPositions) return load(expression.dtype, {{id, map}});
    if (expression.kind == kStore) return value_of(expression.operands[0], map);
    if (expression.kind == kGather)
      return value_of(expression.operands[0], maps_.then(map, graph_.map_of(id)));
    if (expression.kind == kOverlay) return overlaid(id, map);
    Instruction instruction = {expression.opcode, expression.dtype, expression.function};
    for (int index = 0; index < kMostOperands && expression.operands[index] >= 0; ++index)
      instruction.operands[index] = value_of(expression.operands[index], map);
    return add(instruction);
  }

  int choose(const Sources& where, int yes, int no) {
    const DType dtype = lowered_.program.instructions[yes].dtype;
    const DType working = working_dtype(dtype);
    const auto converted = [&](int value, DType to) {
      return dtype == working ? value : add({Opcode::kCast, to, {}, {value, -1, -1}});
    };
    const int condition = load(DType::kBool, where);
    yes = converted(yes, working);
    no = converted(no, working);
    return converted(add({Opcode::kApply, working, Function::kWhere, {condition, yes, no}}), dtype);
  }

  bool is_open_overlay(ExpressionId id) const {
    return id >= 0 && graph_[id].kind == kOverlay && !decisions_[id].is_loaded;
  }

  // The plain reads at the top of a stack of overlays become one load.
  int overlaid(ExpressionId top, int map) {
    const DType dtype = graph_[top].dtype;
    Sources sources;
    Sources covered;
    std::set<int> complete;
    ExpressionId id = top;
    for (; id == top || is_open_overlay(id); id = graph_[id].operands[1]) {
      members_.insert(id);
      const int window = maps_.then(map, graph_.map_of(id));
      if (maps_[window].count() == 0) continue;
      if (!decisions_[graph_[id].operands[0]].is_plain_read) break;
      add_sources(graph_[id].operands[0], window, sources, complete);
      if (maps_[window].count() == maps_[map].count()) return load(dtype, sources);
      const Load::Source mask = {Load::kTrue, maps_.id_of_indices(window)};
      if (std::ranges::count(covered, mask) == 0) covered.push_back(mask);
    }
    if (id == kZeros || (id != top && decisions_[id].is_plain_read)) {
      add_sources(id, map, sources, complete);
      return load(dtype, sources);
    }
    const int below = id == top ? with_computed_window(id, map) : value_of(id, map);
    return sources.empty() ? below : choose(covered, load(dtype, sources), below);
  }

  // Loads give zero outside their window, and so do sums and products of them. The gradient of a
  // slice is mostly of that kind, and then needs no mask.
  bool is_zero_outside_window(int value) {
    using enum Function;
    const Instruction instruction = lowered_.program.instructions[value];
    if (!instruction.is_computed()) return instruction.opcode == Opcode::kLoad;
    if (const auto found = is_zero_outside_.find(value); found != is_zero_outside_.end())
      return found->second;
    const auto is_zero = [&](int operand) {
      return is_zero_outside_window(instruction.operands[operand]);
    };
    const auto is_factor = [&](int operand) {
      const Instruction& factor = lowered_.program.instructions[instruction.operands[operand]];
      return factor.opcode == Opcode::kNumber &&
             is_ordinary(graph_.number_of(lowered_.numbers[factor.operands[0]]));
    };
    const Function function = instruction.function;
    bool holds = false;
    if (instruction.opcode != Opcode::kApply || function == kNegative) {
      holds = instruction.opcode != Opcode::kComplex && is_zero(0);
    } else if (function == kAdd || function == kSubtract) {
      holds = is_zero(0) && is_zero(1);
    } else if (function == kMultiply) {
      holds = is_zero(0) ? is_zero(1) || is_factor(1) : is_factor(0) && is_zero(1);
    } else if (function == kDivide) {
      holds = is_zero(0) && is_factor(1);
    }
    return is_zero_outside_[value] = holds;
  }

  int with_computed_window(ExpressionId id, int map) {
    const ExpressionId base = graph_[id].operands[1];
    int window = maps_.then(map, graph_.map_of(id));
    ExpressionId value = graph_[id].operands[0];
    // The gradient of nested slices has zeros around zeros.
    while (base == kZeros && is_open_overlay(value) && graph_[value].operands[1] == kZeros) {
      members_.insert(value);
      window = maps_.then(window, graph_.map_of(value));
      value = graph_[value].operands[0];
    }
    const int inside = value_of(value, window);
    if (maps_[window].count() == maps_[map].count()) return inside;
    if (base == kZeros && is_zero_outside_window(inside)) return inside;
    const int outside = base == kZeros ? load(graph_[id].dtype, {}) : value_of(base, map);
    return choose({{Load::kTrue, maps_.id_of_indices(window)}}, inside, outside);
  }

  const ExpressionGraph& graph_;
  const std::vector<Grouping::Decision>& decisions_;
  const Grouping::Group& group_;
  MapTable& maps_;
  LoweredGroup lowered_;
  std::map<Instruction, int> instructions_;
  std::map<std::pair<DType, Sources>, int> loads_;
  std::map<ExpressionId, int> numbers_;
  std::map<std::pair<ExpressionId, int>, int> values_;
  std::map<int, bool> is_zero_outside_;
  std::set<ExpressionId> members_;
};

}  // namespace

LoweredGroup lower_group(const ExpressionGraph& graph, const Grouping& grouping,
                         const Grouping::Group& group, MapTable& maps) {
  return Lowering(graph, grouping, group, maps).finish();
}

}  // namespace shardtensor::internal
