#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "shardtensor/collectives/fault/recent_calls.h"
#include "shardtensor/collectives/p2p/link_state.h"
#include "shardtensor/collectives/p2p/p2p_ops.h"
#include "shardtensor/collectives/trace/trace.h"
#include "shardtensor/collectives/traffic.h"

namespace shardtensor::internal {

/// One rank's end of a transport that spans the world, shared by any number of groups. It runs
/// their exchanges in the order begun, gives each wait a deadline, and spreads the first failure
/// to all ranks, after which it refuses every call.
class Channel {
 public:
  struct Context {
    const char* operation = "";
    Seconds timeout = {};
    bool is_metadata = false;
    bool waits_at_once = false;
  };

  /// What the channels of one rank share.
  struct Siblings {
    Traffic traffic;
    std::unique_ptr<Trace> trace;  ///< Null unless asked for.
    Channel* latest = nullptr;     ///< The only one that may have exchanges pending.
    /// Those that a blocked rank listens to, the control channel first.
    std::vector<Channel*> watched;
    std::set<int> departed;  ///< The ranks that have said farewell.
    uint64_t long_waits = 0;
    bool is_checking_consistency = false;  ///< Then `reset_error_counts` comes next.

    /// Whether a rank has timed out and not been heard of since.
    void set_missing_a_rank(bool is_missing);
    bool is_missing_a_rank = false;
  };

  /// The first to be made with `siblings` is their control channel. Data for the ranks of `host` go
  /// through shared memory.
  Channel(std::unique_ptr<Transport> transport, int rank, int size,
          std::shared_ptr<Siblings> siblings, std::shared_ptr<const ShmContext> host = nullptr);
  ~Channel();

  int rank() const { return link_state_.rank; }
  int size() const { return static_cast<int>(link_state_.to.size()); }
  bool is_control() const { return is_control_; }
  bool has_failed() const { return failure_.has_value(); }
  /// Whether this process is a forked child of the one that connected.
  bool is_inherited() const;
  const std::optional<Error>& failure() const { return failure_; }
  Siblings& siblings() const { return *siblings_; }
  const LinkState& link_state() const { return link_state_; }
  const RecentCalls& recent_calls() const { return recent_calls_; }

  uint64_t start(const Context& context, const Header& header, const P2POps& ops);
  void wait(uint64_t request);
  /// Finishes what is pending on any sibling. `start` does so too.
  void take_turn();

  /// Throws as `start` would if the channel has failed here or, as far as is known, elsewhere.
  void check(const char* operation);
  void serve_gpus() { is_for_gpus_ = true; }
  void count_streams_with(const std::vector<int>& members);
  void remember(const Header& call) { recent_calls_.add(call); }

  /// Counts a rejected call that `members` take part in, and tells them of the error; see
  /// `ProcessGroup::reject`.
  void reject(const std::vector<int>& members, const Error& error);
  void skip(const std::vector<int>& members, const char* operation);
  /// Where a GPU carries the calls, whose waits send no probes: tells `peer` that this rank will
  /// make no more before the next `reset_error_counts`. If the peer has made more, it fails with
  /// `reason`.
  void tell_of_halt(int peer, const Error& reason);
  /// Forgets all rejections. Every rank does so at a point where they are known to be in step.
  void reset_error_counts();
  uint64_t error_count_resets() const { return error_count_resets_; }
  void abort(const Error& error);
  /// Tells the other ranks of a failure, which this one meets as they do: in its wait or next call.
  void declare(const Error& error, bool ends_all_meshes);
  /// Delivers what has been sent and disconnects. Later calls throw.
  void close();

  /// Takes in the notices that have arrived, and returns the probes and answers among them.
  std::vector<ControlMessage> read_control_messages();
  /// The notice, among those read, that means the exchanges begun cannot all succeed.
  const ControlMessage* fatal_control_message() const;
  /// What this rank throws on account of a fatal notice, without the operation's name.
  Error error_in(const ControlMessage& control_message) const;
  void notify(int peer, const ControlMessage& control_message);
  /// Whether this rank has done its part of the message that another one is waiting for.
  bool has_posted_for(const Wait& wait) const;

  /// Whether any world of this process is missing a rank, which may never answer again.
  static bool has_lost_a_rank();

 private:
  struct Pending;

  void disown();
  void disown_if_inherited();
  void refuse_after_failure(const char* operation);
  void await(const Pending& pending, absl::FunctionRef<bool()> attempt);
  Error explain(const HeaderMismatch& mismatch);
  [[noreturn]] void fail_operation(const Context& context, const Error& caught);
  /// A failure on another channel, as the likely reason why a peer has hung up on this one.
  const ControlMessage* failure_nearby();
  void shut_down(const ControlMessage& reason, bool tell_others);
  void notify_all(const ControlMessage& control_message);
  ControlMessage make_control_message(ControlMessage::Kind kind, const Error& error) const;

  std::unique_ptr<Transport> transport_;
  std::shared_ptr<const ShmContext> host_;
  LinkState link_state_;
  RecentCalls recent_calls_;
  std::shared_ptr<Siblings> siblings_;
  bool is_control_;
  int fork_depth_;
  bool is_for_gpus_ = false;
  std::vector<std::unique_ptr<Pending>> pending_;  // Oldest first.
  std::vector<std::unique_ptr<Pending>> spare_;
  uint64_t finished_ = 0;
  uint64_t control_messages_read_ = 0;
  std::vector<ControlMessage> faults_;  // Rejections, and last a failure if one has come.
  int64_t rejections_announced_ = 0;
  uint64_t error_count_resets_ = 0;
  std::optional<Error> last_rejection_;  // Unless an exchange has finished since.
  std::optional<Error> failure_;
};

}  // namespace shardtensor::internal
