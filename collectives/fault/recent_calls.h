#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string>
#include <vector>

#include "shardtensor/collectives/p2p/signature.h"

namespace shardtensor::internal {

/// The headers of a rank's last calls on one channel. A header's history marks its place among its
/// group's calls, so another rank's can be set against the right one even if either is ahead.
class RecentCalls {
 public:
  explicit RecentCalls(int rank) : rank_(rank) {}

  void add(const Header& call) { calls_[count_++ % calls_.size()] = call; }
  const Header& latest() const { return calls_[(count_ - 1) % calls_.size()]; }

  /// The calls of its group that came before `call`, as far as they are kept, the latest first.
  std::vector<Header> leading_to(const Header& call) const;

  /// What differs, if this rank made another call in the place of the one that `peer` made.
  std::optional<std::string> contradiction(const Header& call, int peer) const;

  /// Says why `peer` is in the call `theirs` where this rank expected it to be in `ours`.
  std::string explain(const Header& ours, const Header& theirs, int peer) const;

 private:
  int rank_;
  std::array<Header, 32> calls_;
  size_t count_ = 0;
};

}  // namespace shardtensor::internal
