#pragma once

// Grouping decides which expressions go to memory, and in which pass. All the others are computed
// in registers wherever they are read, so a shift of one moves to the inputs that it is made from.
//
// The decisions follow from the graph alone, and so are the same on every rank.

#include <span>
#include <vector>

#include "shardtensor/fusion/expression_graph.h"
#include "shardtensor/fusion/map_table.h"

namespace shardtensor::internal {

struct Grouping {
  /// A group is one pass over a spec. It reads from memory only what lower levels have written.
  struct Group {
    int level;
    /// This expression has the spec of the pass.
    ExpressionId domain;
    std::vector<ExpressionId> results;
  };
  struct Decision {
    /// This says whether the expression is the result of a group.
    bool is_result = false;
    /// This says whether its readers always load it from memory.
    bool is_loaded = false;
    /// This says whether it only chooses among numbers and expressions that are loaded.
    bool is_plain_read = false;
    int level = 0;
  };

  /// The groups are in ascending order of their levels.
  std::vector<Group> groups;
  /// There is one for each expression.
  std::vector<Decision> decisions;
};

/// Groups what is needed to compute the `results`, which are no inputs.
Grouping group_expressions(const ExpressionGraph& graph, std::span<const ExpressionId> results,
                           MapTable& maps);

}  // namespace shardtensor::internal
