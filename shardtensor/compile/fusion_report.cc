#include "shardtensor/compile/fusion_report.h"

#include <absl/strings/str_format.h>

#include <ostream>

#include "shardtensor/fusion/fusion_log.h"

namespace shardtensor {

FusionReport::FusionReport() : log_(std::make_unique<internal::FusionLog>()) {
  log_->outer = std::exchange(internal::thread_context.fusion_log, log_.get());
}

// Reports need not end in the order in which they began.
FusionReport::~FusionReport() {
  internal::FusionLog** link = &internal::thread_context.fusion_log;
  while (*link != nullptr && *link != log_.get()) link = &(*link)->outer;
  if (*link != nullptr) *link = log_->outer;
}

int64_t FusionReport::groups() const { return log_->groups; }
int64_t FusionReport::unfused() const { return log_->unfused; }
int64_t FusionReport::rounds() const { return log_->rounds; }
int64_t FusionReport::programs_built() const { return log_->programs_built; }

std::string to_string(const FusionReport& report) {
  const internal::FusionLog& log = *report.log_;
  std::string text = absl::StrFormat("%d fused group(s), %d round(s) of messages, %d not fused\n",
                                     log.groups, log.rounds, log.unfused);
  for (const std::string& line : log.lines) text += "  " + line + "\n";
  if (log.lines_left_out > 0) text += absl::StrFormat("  and %d more\n", log.lines_left_out);
  return text;
}

std::ostream& operator<<(std::ostream& out, const FusionReport& report) {
  return out << to_string(report);
}

}  // namespace shardtensor
