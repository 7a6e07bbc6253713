#pragma once

#include <chrono>
#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "shardtensor/collectives/exchange.h"
#include "shardtensor/collectives/transport.h"

namespace shardtensor::internal {

using Seconds = std::chrono::duration<double>;

/// One rank's end of a transport that spans the world, shared by any number of groups. It runs
/// their exchanges in the order begun, gives each wait a deadline, and spreads the first failure
/// to all ranks, after which it refuses every call.
class Channel {
 public:
  struct Context {
    const char* operation = "";
    Seconds timeout = {};
    bool is_metadata = false;
  };

  /// What the channels of one rank share.
  struct Siblings {
    Traffic traffic;
    Channel* latest = nullptr;  ///< The only one that may have exchanges pending.
  };

  Channel(std::unique_ptr<Transport> transport, int rank, int size,
          std::shared_ptr<Siblings> siblings);
  ~Channel();

  int rank() const { return wire_.rank; }
  int size() const { return static_cast<int>(wire_.to.size()); }
  bool has_failed() const { return failure_.has_value(); }

  uint64_t start(const Context& context, const Header& header, const Batch& batch);
  void wait(uint64_t ticket);

  /// Counts a rejected call that `members` take part in, and tells them of the error if there is
  /// one; see `ProcessGroup::reject`.
  void reject(const std::vector<int>& members, const Error* announced);
  void abort(const Error& error);
  /// Delivers what has been sent and disconnects. Later calls throw.
  void close();

  /// Whether any channel of this process has timed out, so that some rank may never answer again.
  static bool has_lost_a_rank();

 private:
  struct Pending {
    explicit Pending(Wire& wire) : exchange(wire) {}
    Context context;
    Exchange exchange;
  };

  void take_turn();
  void await(const Context& context, Transport::Request request, int peer);
  /// The notice, if any has come, that means the exchanges begun cannot all succeed.
  const Notice* fatal_notice();
  [[noreturn]] void fail_operation(const Context& context, const Error& cause);
  void shut_down(const Notice& reason, bool tell_others);
  Notice make_notice(Notice::Kind kind, const Error& error) const;

  std::unique_ptr<Transport> transport_;
  Wire wire_;
  std::shared_ptr<Siblings> siblings_;
  std::vector<std::unique_ptr<Pending>> pending_;  // Oldest first.
  std::vector<std::unique_ptr<Pending>> spare_;
  uint64_t finished_ = 0;
  std::vector<Notice> notices_;
  int64_t rejections_announced_ = 0;
  std::optional<Error> failure_;
};

}  // namespace shardtensor::internal
