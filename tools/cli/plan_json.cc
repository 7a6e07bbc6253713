#include <absl/strings/str_format.h>
#include <absl/strings/str_join.h>

#include "tools/cli/plan_report.h"

// Every string here is one of our own, with nothing to escape.

namespace shardtensor::tools {
namespace {

std::string box_members(const Box& box) {
  return absl::StrFormat(R"("offset": %s, "shape": %s)", to_string(box.offset),
                         to_string(box.shape));
}

std::string array_of(const std::vector<std::string>& items, const std::string& indent) {
  if (items.empty()) return "[]";
  return absl::StrFormat("[\n%s  %s\n%s]", indent, absl::StrJoin(items, ",\n  " + indent), indent);
}

std::string boxes_of(const internal::Layout& layout) {
  std::vector<std::string> boxes(layout.topology().size());
  for (int rank = 0; rank < layout.topology().size(); ++rank) {
    boxes[rank] =
        absl::StrFormat("{%s}", box_members(layout.box_at(layout.topology().coordinate_at(rank))));
  }
  return array_of(boxes, "  ");
}

std::string step_of(const PlanReport::Step& step) {
  std::vector<std::string> messages;
  messages.reserve(step.listed.size());
  for (const PlanReport::Message& message : step.listed) {
    messages.push_back(absl::StrFormat(R"({"from": %d, "to": %d, %s, "bytes": %d})", message.from,
                                       message.to, box_members(message.box), message.bytes));
  }
  return absl::StrFormat(
      R"({"description": "%s", "algorithm": "%s", "message_count": %d, "bytes": %d, "messages": %s})",
      step.description, step.algorithm, step.messages, step.bytes, array_of(messages, "    "));
}

}  // namespace

std::string to_json(const PlanReport& report) {
  std::vector<std::string> steps;
  steps.reserve(report.steps.size());
  for (const PlanReport::Step& step : report.steps) steps.push_back(step_of(step));
  return absl::StrFormat(
      R"({
  "shape": %s,
  "mesh": %s,
  "dtype": "%s",
  "backend": "%s",
  "source_boxes": %s,
  "target_boxes": %s,
  "steps": %s,
  "message_count": %d,
  "bytes_moved": %d,
  "ranks_per_host": %d,
  "within_hosts": {"message_count": %d, "bytes": %d},
  "between_hosts": {"message_count": %d, "bytes": %d},
  "most_per_rank": {"messages_sent": %d, "tensor_bytes": %d, "peak_bytes": %d}
}
)",
      to_string(report.source.shape()), to_string(report.source.topology().shape()),
      to_string(report.dtype), to_string(report.backend), boxes_of(report.source),
      boxes_of(report.target), array_of(steps, "  "), report.total().messages, report.total().bytes,
      report.ranks_per_host, report.within_hosts.messages, report.within_hosts.bytes,
      report.between_hosts.messages, report.between_hosts.bytes, report.most_messages_sent,
      report.tensor_bytes, report.peak_bytes);
}

}  // namespace shardtensor::tools
