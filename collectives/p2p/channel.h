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
/// their exchanges in the order in which they began, and gives each wait a deadline. It reports the
/// first failure to all ranks, and then refuses every call.
class Channel {
 public:
  struct Context {
    const char* operation = "";
    Seconds timeout = {};
    bool is_metadata = false;
    bool waits_at_once = false;
  };

  /// The state that all the channels of one rank share.
  struct RankState {
    Traffic traffic;
    std::unique_ptr<Trace> trace;  ///< This is null unless tracing is on.
    Channel* latest = nullptr;     ///< The only channel that may have exchanges pending.
    /// The channels that a blocked rank listens to, the control channel first.
    std::vector<Channel*> watched;
    std::set<int> departed;  ///< The ranks that have announced that they left the job.
    uint64_t long_waits = 0;
    bool is_checking_consistency = false;  ///< If this is set, `reset_error_counts` comes next.

    /// Records whether a wait for some rank has timed out, and that rank has not been heard from
    /// since.
    void set_missing_a_rank(bool is_missing);
    bool is_missing_a_rank = false;
  };

  /// The first channel that is made with a `rank_state` is the rank's control channel. Data for the
  /// peers in `shm` go through shared memory.
  Channel(std::unique_ptr<Transport> transport, int rank, int size,
          std::shared_ptr<RankState> rank_state, std::shared_ptr<const ShmContext> shm = nullptr);
  ~Channel();

  int rank() const { return links_.rank; }
  int size() const { return static_cast<int>(links_.to.size()); }
  bool is_control() const { return is_control_; }
  bool has_failed() const { return failure_.has_value(); }
  /// Whether this process is a forked child of the one that connected.
  bool is_inherited() const;
  const std::optional<Error>& failure() const { return failure_; }
  RankState& rank_state() const { return *rank_state_; }
  const LinkState& link_state() const { return links_; }
  const RecentCalls& recent_calls() const { return recent_calls_; }

  uint64_t start(const Context& context, const Header& header, const P2POps& ops);
  void wait(uint64_t request);
  /// Finishes the pending exchanges of the rank's other channels. `start` does so too.
  void finish_other_channels();

  /// Throws as `start` would if the channel has failed here or, as far as is known, elsewhere.
  void check(const char* operation);
  void serve_gpus() { is_for_gpus_ = true; }
  void count_streams_with(const std::vector<int>& members);
  void remember(const Header& call) { recent_calls_.add(call); }

  /// Counts a rejected call that `members` take part in, and tells them of the error; see
  /// `ProcessGroup::reject`.
  void reject(const std::vector<int>& members, const Error& error);
  void skip(const std::vector<int>& members, const char* operation);
  /// Tells `peer` that this rank will make no more calls before the next `reset_error_counts`. If
  /// the peer has made more, it fails with `reason`. This acts only on a channel whose data a GPU
  /// carries, since waits for a GPU send no probes.
  void announce_halt(int peer, const Error& reason);
  /// Forgets all rejections. Every rank calls this at a point where the ranks are known to be in
  /// step.
  void reset_error_counts();
  uint64_t error_count_resets() const { return error_count_resets_; }
  void abort(const Error& error);
  /// Tells the other ranks of a failure. This rank then throws it as they do, from its current wait
  /// or its next call.
  void declare_failure(const Error& error, bool ends_all_meshes);
  /// Delivers what has been sent and disconnects. Later calls throw.
  void close();

  /// Reads the control messages that have arrived, and returns the probes and answers among them.
  std::vector<ControlMessage> read_control_messages();
  /// Returns a control message, among those read, which means that the pending exchanges cannot all
  /// succeed. Returns null if there is none.
  const ControlMessage* fatal_control_message() const;
  /// Returns the error that this rank throws for a fatal control message, without the operation's
  /// name.
  Error error_in(const ControlMessage& message) const;
  void notify(int peer, const ControlMessage& message);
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
  /// Returns a failure on another channel, if there is one, as the likely reason why a peer has
  /// disconnected from this one.
  const ControlMessage* failure_on_any_channel();
  void shut_down(const ControlMessage& reason, bool tell_others);
  void notify_all(const ControlMessage& message);
  ControlMessage make_control_message(ControlMessage::Kind kind, const Error& error) const;

  std::unique_ptr<Transport> transport_;
  std::shared_ptr<const ShmContext> shm_;
  LinkState links_;
  RecentCalls recent_calls_;
  std::shared_ptr<RankState> rank_state_;
  bool is_control_;
  int fork_depth_;
  bool is_for_gpus_ = false;
  std::vector<std::unique_ptr<Pending>> pending_;  // The oldest comes first.
  std::vector<std::unique_ptr<Pending>> spare_;
  uint64_t finished_ = 0;
  uint64_t control_messages_read_ = 0;
  // The rejections that have arrived, followed by a failure if one has.
  std::vector<ControlMessage> faults_;
  int64_t rejections_announced_ = 0;
  uint64_t error_count_resets_ = 0;
  std::optional<Error> last_rejection_;  // This is cleared when an exchange finishes.
  std::optional<Error> failure_;
};

}  // namespace shardtensor::internal
