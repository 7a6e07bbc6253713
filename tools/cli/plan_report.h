#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "shardtensor/base/dtype.h"
#include "shardtensor/collectives/backend.h"
#include "shardtensor/mesh/layout.h"

namespace shardtensor::tools {

/// Describes one redistribution, as planned for every rank of its mesh.
struct PlanReport {
  /// A step lists no more than this many of its messages.
  static constexpr size_t kMaxListed = 4096;

  /// A message of several boxes is listed once for each.
  struct Message {
    int from;
    int to;
    Box box;
    int64_t bytes;
  };

  struct Step {
    std::string description;
    /// The kind of algorithm that the step is part of.
    std::string algorithm;
    std::vector<Message> listed = {};
    int64_t messages = 0;
    int64_t bytes = 0;
  };

  struct Count {
    int64_t messages = 0;
    int64_t bytes = 0;
  };

  /// Each host is taken to have `its_ranks_per_host` consecutive ranks.
  PlanReport(internal::Layout from, internal::Layout to, DType element_type, int its_ranks_per_host,
             Backend its_backend);

  internal::Layout source;
  internal::Layout target;
  DType dtype;
  std::vector<Step> steps;
  int ranks_per_host;
  Backend backend;
  Count within_hosts;
  Count between_hosts;
  // Each of these three is the largest value of any rank.
  int64_t most_messages_sent = 0;
  int64_t tensor_bytes = 0;  ///< This counts a rank's shards before and after.
  int64_t peak_bytes = 0;    ///< This adds a rank's temporary memory.

  Count total() const {
    return {within_hosts.messages + between_hosts.messages,
            within_hosts.bytes + between_hosts.bytes};
  }
};

std::string to_text(const PlanReport& report);
std::string to_json(const PlanReport& report);

}  // namespace shardtensor::tools
