#pragma once

// Lowering turns a group into a fused program. All its shifts end up in the loads of that program.

#include <vector>

#include "shardtensor/fusion/grouping.h"

namespace shardtensor::internal {

/// A load gives, at each index of its group, the element of the first source whose map has that
/// index. It gives zero if there is none.
struct Load {
  /// As a source, this is a bool that is true.
  static constexpr ExpressionId kTrue = -3;

  struct Source {
    friend auto operator<=>(const Source&, const Source&) = default;

    /// This is in memory, or is a number or positions.
    ExpressionId expression;
    int map;
  };

  std::vector<Source> sources;
};

struct LoweredGroup {
  /// Its outputs are the group's results.
  FusedProgram program;
  /// There is one for each input of the program.
  std::vector<Load> loads;
  /// There is one for each number of the program.
  std::vector<ExpressionId> numbers;
  /// These are the expressions that the program covers, in ascending order.
  std::vector<ExpressionId> members;
};

LoweredGroup lower_group(const ExpressionGraph& graph, const Grouping& grouping,
                         const Grouping::Group& group, MapTable& maps);

}  // namespace shardtensor::internal
