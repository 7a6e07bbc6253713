#pragma once

#include <cstdint>
#include <iosfwd>
#include <memory>
#include <string>

namespace shardtensor {

namespace internal {
struct FusionLog;
}  // namespace internal

/// While a report lives, it notes what compiled functions and their gradients do on this thread.
class FusionReport {
 public:
  [[nodiscard]] FusionReport();
  FusionReport(const FusionReport&) = delete;
  FusionReport& operator=(const FusionReport&) = delete;
  ~FusionReport();

  /// Returns the number of groups that have run. Each is one pass over its tensors.
  int64_t groups() const;
  /// Returns the number of operators that were not fused.
  int64_t unfused() const;
  /// Returns the number of rounds of messages that the groups took.
  int64_t rounds() const;
  /// Returns the number of groups whose program was not in the cache, and had to be built.
  int64_t programs_built() const;

 private:
  friend std::string to_string(const FusionReport& report);

  std::unique_ptr<internal::FusionLog> log_;
};

/// Lists, in order, the groups, the rounds of messages, and the operators that were not fused with
/// the reason for each.
std::string to_string(const FusionReport& report);
std::ostream& operator<<(std::ostream& out, const FusionReport& report);

}  // namespace shardtensor
