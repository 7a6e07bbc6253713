#pragma once

#include <cstdint>
#include <memory>
#include <utility>
#include <vector>

#include "shardtensor/base/device.h"
#include "shardtensor/base/error.h"
#include "shardtensor/collectives/algorithms/network.h"
#include "shardtensor/collectives/algorithms/schedule.h"
#include "shardtensor/collectives/p2p/p2p_ops.h"
#include "shardtensor/collectives/p2p/signature.h"

namespace shardtensor::internal {

struct RecentCollectives;

/// A set of ranks that communicate, over untyped, strided regions on the group's device. This is
/// what a backend gives the executor; other code runs plans.
///
/// Every member makes the same calls in the same order, with one thread at a time. A call has any
/// number of rounds, which may differ between members that do not talk to each other. Peers are
/// world ranks.
///
/// Once `exchange` or `wait` returns, the work that the caller issues next on the device sees the
/// result. On the CPU that means that the round is done, but a stream-ordered backend need only
/// have enqueued it.
///
/// Any `Error` but `kInvalidArgument` means that the group has failed for good.
class ProcessGroup {
 public:
  using Request = uint64_t;

  ProcessGroup(const ProcessGroup&) = delete;
  ProcessGroup& operator=(const ProcessGroup&) = delete;
  virtual ~ProcessGroup() = default;

  const Participants& participants() const { return members_; }
  const std::vector<int>& ranks() const { return *members_.ranks; }
  int size() const { return members_.size(); }
  /// `index` is this rank's position in `ranks()`, and `rank` is its world rank.
  int index() const { return members_.index; }
  int rank() const { return rank_; }

  virtual Device device() const = 0;
  virtual const Network& network() const = 0;
  /// Returns a group of the same ranks for regions on the CPU.
  virtual ProcessGroup& on_cpu() { return *this; }
  /// Makes a group of some members, this rank among them. Does not communicate. `id` distinguishes
  /// it from this group's other subgroups.
  virtual std::unique_ptr<ProcessGroup> subgroup(std::vector<int> ranks, uint64_t id) const = 0;

  /// Begins a call, and adds it to the group's history.
  virtual SignedCall sign(const Signature& signature) = 0;
  /// Begins a round of sends and receives without waiting for any peer. Their memory is in use
  /// until `wait` returns.
  virtual Request start(const SignedCall& call, const P2POps& ops) = 0;
  /// Begins a collective of the library that `network()` names. `regions` holds the plan's sends
  /// and receives, as its pattern describes them.
  virtual Request start_native(const SignedCall& call, const NativeCollective& collective,
                               const P2POps& regions) = 0;
  /// Completes a request and all that began before it, so ranks may wait in any order.
  virtual void wait(Request request) = 0;
  virtual void exchange(const SignedCall& call, const P2POps& ops) { wait(start(call, ops)); }

  /// Throws if work has failed after its `wait` returned, as it can on a GPU's stream.
  virtual void check(const char* /*operation*/) {}
  /// Adds to the group's history a call that all members make but that another group carries. The
  /// next exchange then shows whether a member skipped it.
  virtual void note(const Signature& signature) = 0;
  /// Records and announces a *rejection*: this rank is throwing `error` from a call that other
  /// members may complete. Unless every member does so at the same point, the group fails when
  /// another member next communicates with this rank.
  virtual void reject(const Error& error) = 0;
  /// Records a rejection as `reject` does, but sends no message. It is for an error that all
  /// members have most likely met.
  virtual void skip(const char* operation) = 0;

  /// The executor keeps these between the group's calls.
  P2POps& spare_ops() { return spare_ops_; }
  std::shared_ptr<RecentCollectives>& recent_collectives() { return recent_collectives_; }

 protected:
  explicit ProcessGroup(Participants members)
      : members_(std::move(members)), rank_(members_.own_rank()) {}

 private:
  Participants members_;
  int rank_;
  P2POps spare_ops_;
  std::shared_ptr<RecentCollectives> recent_collectives_;
};

}  // namespace shardtensor::internal
