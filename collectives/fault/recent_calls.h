#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "shardtensor/collectives/p2p/signature.h"

namespace shardtensor::internal {

/// The headers of a rank's last calls on one channel. A header's `history` identifies its position
/// among its group's calls. So another rank's header can be compared with the corresponding one
/// here, even if either rank is ahead.
class RecentCalls {
 public:
  explicit RecentCalls(int rank) : rank_(rank) {}

  void add(const Header& call) { calls_[count_++ % calls_.size()] = call; }
  const Header& latest() const { return calls_[(count_ - 1) % calls_.size()]; }

  /// Returns the calls of the same group that came before `call`, the latest first, as far as they
  /// are kept.
  std::vector<Header> leading_to(const Header& call) const;

  /// Describes the difference, if this rank made another call at the position where `peer` made
  /// `call`.
  std::optional<std::string> contradiction(const Header& call, int peer) const;

  /// Says why `peer` is in the call `theirs` where this rank expected it to be in `ours`.
  std::string explain(const Header& ours, const Header& theirs, int peer) const;

 private:
  int rank_;
  std::array<Header, 32> calls_;
  size_t count_ = 0;
};

}  // namespace shardtensor::internal
