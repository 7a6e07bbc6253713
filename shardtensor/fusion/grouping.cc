#include "shardtensor/fusion/grouping.h"

#include <algorithm>
#include <array>
#include <set>

namespace shardtensor::internal {
namespace {

// Costs count simple vector instructions. Writing a value to memory and reading it again, often
// after another round of messages, costs about this much.
constexpr int kCostOfMemory = 64;
constexpr int kCostOfSlowFunction = 72;
constexpr int kMostArraysReadAgain = 2;
// A value that is read at two shifts, as a flux is, is computed twice up to this cost.
constexpr int kMostCostComputedTwice = 400;
// Repeated shifts would multiply the reads without these limits.
constexpr int kMostRecomputations = 9;
constexpr size_t kMostReads = 64;
// A result may wait for this many levels, to share the pass of another.
constexpr int kMostDelay = 2;
// The arrays of an expression that waits longer than this are worth freeing.
constexpr int kMostLevelsWaited = 4;

// The costs must not depend on the processor, since ranks may run on different ones.
int cost_of(const Expression& expression) {
  using enum Function;
  constexpr std::array kScalarLoops = {kLog2,  kLog10,       kSinh,      kCosh,  kAsinh,
                                       kAcosh, kAtanh,       kNextAfter, kPow,   kAtan2,
                                       kHypot, kFloorDivide, kRemainder, kPhilox};
  if (expression.kind != Expression::Kind::kCompute) return 1;
  const DType dtype = expression.dtype;
  const bool has_machine_code =
      dtype == DType::kFloat32 || dtype == DType::kFloat64 || dtype == DType::kBool;
  const Function function = expression.function;
  const bool is_transcendental = (function >= kExp && function <= kSoftplus) ||
                                 function == kLogAddExp || function == kGeluTanhGradient;
  if (std::ranges::count(kScalarLoops, function) != 0 || (is_transcendental && is_complex(dtype)))
    return kMostCostComputedTwice + 1;
  if (is_transcendental) return kCostOfSlowFunction;
  return !has_machine_code || function == kDivide || function == kSqrt ? 8 : 1;
}

class Grouper {
 public:
  using enum Expression::Kind;

  Grouper(const ExpressionGraph& graph, std::span<const ExpressionId> results, MapTable& maps)
      : graph_(graph),
        maps_(maps),
        is_needed_(graph.needed_by(results)),
        decisions_(graph.size()),
        reads_(graph.size()),
        is_overwritten_(graph.size()),
        visits_(graph.size()) {
    for (const ExpressionId result : results) decisions_[result].is_result = true;
  }

  Grouping finish() {
    for_each_needed([&](ExpressionId id) { decide_by_operands(id); });
    for (ExpressionId id = graph_.size() - 1; id >= 0; --id) {
      if (is_needed_[id]) decide_by_readers(id);
    }
    for_each_needed([&](ExpressionId id) {
      decisions_[id].is_plain_read = is_plain_read(id);
      set_earliest_level(id);
    });
    delay_results();
    // An expression that is stored early must still come after the results that it reads.
    for_each_needed([&](ExpressionId id) { set_earliest_level(id); });
    keep_between_levels();
    std::map<std::pair<int, int>, Grouping::Group> groups;
    for_each_needed([&](ExpressionId id) {
      if (!decisions_[id].is_result) return;
      const Grouping::Group empty = {decisions_[id].level, domain_of(id), {}};
      groups.try_emplace({empty.level, graph_[empty.domain].spec}, empty)
          .first->second.results.push_back(id);
    });
    Grouping grouping = {{}, std::move(decisions_)};
    for (auto& [key, group] : groups) grouping.groups.push_back(std::move(group));
    return grouping;
  }

 private:
  // A read is the spec of a pass, with a map from its indices.
  using Read = std::pair<int, int>;

  template <typename Fn>
  void for_each_needed(Fn fn) const {
    for (ExpressionId id = 0; id < graph_.size(); ++id) {
      if (is_needed_[id]) fn(id);
    }
  }

  ExpressionId domain_of(ExpressionId id) const {
    return graph_[id].kind == kReduce ? graph_[id].operands[0] : id;
  }
  int64_t size_of(ExpressionId id) const { return graph_.spec_of(id).shape().numel(); }

  void put_in_memory(ExpressionId id) {
    decisions_[id].is_result = decisions_[id].is_loaded = decisions_[id].is_plain_read = true;
  }

  bool is_plain_read(ExpressionId id) const {
    const Expression& expression = graph_[id];
    if (decisions_[id].is_loaded || expression.kind == kNumber) return true;
    bool is_plain = expression.kind == kGather || expression.kind == kOverlay;
    expression.for_each_operand(
        [&](ExpressionId operand) { is_plain &= decisions_[operand].is_plain_read; });
    return is_plain;
  }

  void decide_by_operands(ExpressionId id) {
    const Expression& expression = graph_[id];
    if (expression.kind == kInput) decisions_[id].is_loaded = true;
    if (expression.kind == kReduce) put_in_memory(id);
    // Both operands of an overlay are computed at every index, of which at most half are wasted.
    if (const auto [value, base, unused] = expression.operands;
        expression.kind == kOverlay && !decisions_[value].is_plain_read) {
      const bool is_base_computed = base != kZeros && !decisions_[base].is_plain_read;
      if (is_base_computed || 2 * graph_.map_of(id).count() < size_of(id)) put_in_memory(value);
    }
    decisions_[id].is_plain_read = is_plain_read(id);
  }

  struct Cost {
    int instructions = 0;
    /// This counts the arrays that are read, apart from small ones.
    int arrays = 0;
  };

  // Returns the cost of an expression from the nearest loads, or from the nearest shifts too. It
  // stops counting at any cost that decides the matter.
  Cost cost_of_inlining(ExpressionId root, bool stops_at_shifts) {
    Cost cost;
    ++visit_;
    for (std::vector<ExpressionId> open = {root};
         !open.empty() && cost.instructions <= kMostCostComputedTwice;) {
      const ExpressionId id = open.back();
      open.pop_back();
      if (graph_[id].kind == kNumber || std::exchange(visits_[id], visit_) == visit_) continue;
      const bool is_read = graph_[id].kind == kGather || decisions_[id].is_plain_read;
      if (decisions_[id].is_loaded || (is_read && stops_at_shifts)) {
        if (size_of(id) > size_of(root) / 4) ++cost.arrays;
        continue;
      }
      if (!is_read) cost.instructions += cost_of(graph_[id]);
      graph_[id].for_each_operand([&](ExpressionId operand) { open.push_back(operand); });
    }
    return cost;
  }

  bool is_cheaper_in_memory(ExpressionId id) {
    if (graph_[id].kind == kNumber || graph_[id].kind == kPositions) return false;
    if (reads_[id].size() > kMostReads) return true;
    if (graph_[id].kind != kCompute) return false;
    // Reads of a small part do not count, so that the choice is the same at all ordinary sizes.
    int times = 0;
    for (const auto& [spec, map] : reads_[id]) {
      const int64_t count = maps_[map].count();
      if (count / 4 >= size_of(id)) return true;
      if (count > size_of(id) / 4) ++times;
    }
    if (times < 2) return false;
    // Each read would otherwise take a mask and a choice, as well as the overlay's own elements.
    if (times > 2 && is_overwritten_[id]) return true;
    const auto [cost, arrays] = cost_of_inlining(id, /*stops_at_shifts=*/true);
    return (times - 2) * cost > kCostOfMemory || cost > kMostCostComputedTwice ||
           (times > kMostRecomputations && cost + arrays > 2);
  }

  void decide_by_readers(ExpressionId id) {
    const Expression& expression = graph_[id];
    if (expression.kind == kInput) return;
    std::set<Read>& reads = reads_[id];
    const ExpressionId domain = domain_of(id);
    const auto own_read = [&] {
      return Read(graph_[domain].spec, maps_.identity(graph_.spec_of(domain).shape()));
    };
    if (decisions_[id].is_result) reads.insert(own_read());
    if (is_cheaper_in_memory(id)) put_in_memory(id);
    if (decisions_[id].is_loaded) reads = {own_read()};
    for (int index = 0; index < kMostOperands; ++index) {
      const ExpressionId operand = expression.operands[index];
      const bool is_mapped =
          index == 0 && (expression.kind == kGather || expression.kind == kOverlay);
      if (operand < 0 || decisions_[operand].is_loaded || graph_[operand].kind == kNumber) continue;
      if (is_mapped ? is_overwritten_[id] && !decisions_[id].is_loaded
                    : expression.kind == kOverlay)
        is_overwritten_[operand] = true;
      for (const auto& [spec, map] : reads) {
        const int moved = is_mapped ? maps_.then(map, graph_.map_of(id)) : map;
        if (maps_[moved].count() > 0) reads_[operand].insert({spec, moved});
      }
    }
  }

  int levels_between(ExpressionId operand) const {
    return decisions_[operand].is_loaded && graph_[operand].kind != kInput ? 1 : 0;
  }

  void set_earliest_level(ExpressionId id) {
    int& level = decisions_[id].level;
    graph_[id].for_each_operand([&](ExpressionId operand) {
      level = std::max(level, decisions_[operand].level + levels_between(operand));
    });
  }

  // Without this, a result that waits for a small factor would not share a pass with the others.
  void delay_results() {
    std::set<std::pair<int, int>> passes;
    for_each_needed([&](ExpressionId id) {
      if (decisions_[id].is_result)
        passes.insert({decisions_[id].level, graph_[domain_of(id)].spec});
    });
    std::vector<int> latest(graph_.size(), INT32_MAX);
    for (ExpressionId id = graph_.size() - 1; id >= 0; --id) {
      if (!is_needed_[id]) continue;
      if (Grouping::Decision& decision = decisions_[id]; decision.is_result) {
        int level = std::min(latest[id], decision.level + kMostDelay);
        while (!passes.contains({level, graph_[domain_of(id)].spec})) --level;
        latest[id] = decision.level = level;
      }
      graph_[id].for_each_operand([&](ExpressionId operand) {
        latest[operand] = std::min(latest[operand], latest[id] - levels_between(operand));
      });
    }
  }

  // An expression that several levels need is stored by the first, unless it is cheap. Otherwise a
  // loop of n steps could compute its first step n times, or keep the arrays of all its steps.
  void keep_between_levels() {
    std::vector<std::pair<int, int>> levels(graph_.size(), {INT32_MAX, -1});
    for (ExpressionId id = graph_.size() - 1; id >= 0; --id) {
      if (!is_needed_[id]) continue;
      Grouping::Decision& decision = decisions_[id];
      auto [first, last] = levels[id];
      const bool waits_long = first - decision.level > kMostLevelsWaited;
      if (!decision.is_result && (first < last || waits_long) && graph_[id].kind == kCompute) {
        const Cost cost = cost_of_inlining(id, /*stops_at_shifts=*/false);
        decision.is_result =
            cost.arrays > kMostArraysReadAgain || cost.instructions >= kCostOfSlowFunction;
        if (decision.is_result && !waits_long) decision.level = first;
      }
      if (decision.is_result) {
        const bool is_loaded_later = decision.is_loaded || graph_[id].kind == kCompute;
        first = decision.level;
        last = is_loaded_later ? first : std::max(first, last);
      }
      graph_[id].for_each_operand([&](ExpressionId operand) {
        levels[operand] = {std::min(levels[operand].first, first),
                           std::max(levels[operand].second, last)};
      });
    }
  }

  const ExpressionGraph& graph_;
  MapTable& maps_;
  std::vector<bool> is_needed_;
  std::vector<Grouping::Decision> decisions_;
  std::vector<std::set<Read>> reads_;
  // This marks the expressions that are read, through shifts alone, as the base of an overlay.
  std::vector<bool> is_overwritten_;
  std::vector<int> visits_;
  int visit_ = 0;
};

}  // namespace

Grouping group_expressions(const ExpressionGraph& graph, std::span<const ExpressionId> results,
                           MapTable& maps) {
  return Grouper(graph, results, maps).finish();
}

}  // namespace shardtensor::internal
