#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardtensor/base/dtype.h"
#include "shardtensor/mesh/layout.h"

namespace shardtensor::tools {

/// A move, planned for every rank of its mesh.
struct PlanReport {
  /// A step lists no more than this many of its messages.
  static constexpr size_t kMostListed = 4096;

  struct Message {
    int from;
    int to;
    Box box;
    int64_t bytes;
  };

  struct Step {
    std::string description;
    std::vector<Message> listed = {};
    int64_t messages = 0;
    int64_t bytes = 0;
  };

  PlanReport(internal::Layout from, internal::Layout to, DType element_type);

  internal::Layout source;
  internal::Layout target;
  DType dtype;
  std::vector<Step> steps;
  int64_t messages = 0;
  int64_t bytes_moved = 0;  ///< Between ranks.
};

std::string to_text(const PlanReport& report);
std::string to_json(const PlanReport& report);

}  // namespace shardtensor::tools
