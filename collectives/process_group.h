#pragma once

#include <cstdint>
#include <memory>
#include <span>
#include <vector>

#include "shardtensor/base/device.h"
#include "shardtensor/base/error.h"
#include "shardtensor/collectives/p2p/p2p_ops.h"
#include "shardtensor/collectives/p2p/signature.h"

namespace shardtensor::internal {

/// A set of ranks that communicate, over untyped, strided regions on the group's device.
///
/// Every member makes the same calls in the same order, with one thread at a time. Peers and roots
/// are world ranks. A span of regions has one per member, in the order of `ranks()`. Regions may be
/// uneven or empty, and no input overlaps an output.
///
/// Once a call or `wait` returns, the work that the caller issues next on the device sees the
/// result. On the CPU that means that the call is done, but a stream-ordered backend need only have
/// enqueued it. A backend supplies `start` and `wait`, and overrides the collectives that it has
/// faster forms of.
///
/// Any `Error` but `kInvalidArgument` means that the group has failed for good.
class ProcessGroup {
 public:
  using Request = uint64_t;

  ProcessGroup(const ProcessGroup&) = delete;
  ProcessGroup& operator=(const ProcessGroup&) = delete;
  virtual ~ProcessGroup() = default;

  const std::vector<int>& ranks() const { return ranks_; }
  int size() const { return static_cast<int>(ranks_.size()); }
  /// `index` is this rank's position in `ranks()`, and `rank` is its world rank.
  int index() const { return index_; }
  int rank() const { return ranks_[index_]; }

  virtual Device device() const = 0;
  /// Returns a group of the same ranks for regions on the CPU.
  virtual ProcessGroup& on_cpu() { return *this; }
  /// Whether the backend has collectives of its own for equal blocks of `dtype`. `op` is given for
  /// those that reduce.
  virtual bool is_native(DType /*dtype*/, std::optional<ReduceOp> /*op*/) const { return false; }

  /// Makes a group of some members, this rank among them. Does not communicate. `id` distinguishes
  /// it from this group's other subgroups.
  virtual std::unique_ptr<ProcessGroup> subgroup(std::vector<int> ranks, uint64_t id) const = 0;

  /// Begins the sends and receives without waiting for any peer. Their memory is in use until
  /// `wait` returns.
  virtual Request start(const Signature& signature, const P2POps& ops) = 0;
  /// Completes a request and all that began before it, so ranks may wait in any order.
  virtual void wait(Request request) = 0;

  virtual void exchange(const Signature& signature, const P2POps& ops) {
    wait(start(signature, ops));
  }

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

  // Each collective adds its dtype, reduction and root to the caller's signature. All ranks get the
  // same bits from a reduction, which takes the members in order unless it is the backend's own.

  virtual void barrier(Signature signature);
  virtual void broadcast(Signature signature, int root, const Region& data);
  virtual void all_reduce(Signature signature, ReduceOp op, const Region& input,
                          const Region& output);
  /// Member i gets the reduction of all members' `inputs[i]`.
  virtual void reduce_scatter(Signature signature, ReduceOp op, std::span<const Region> inputs,
                              const Region& output);
  /// `input` may be `outputs[index()]` itself.
  virtual void all_gather(Signature signature, const Region& input,
                          std::span<const Region> outputs);
  /// Only the root passes `outputs`.
  virtual void gather(Signature signature, int root, const Region& input,
                      std::span<const Region> outputs);
  /// Only the root passes `inputs`.
  virtual void scatter(Signature signature, int root, std::span<const Region> inputs,
                       const Region& output);
  virtual void all_to_all(Signature signature, std::span<const Region> inputs,
                          std::span<const Region> outputs);

 protected:
  ProcessGroup(std::vector<int> ranks, int own_rank);

  int index_of_root(const Signature& signature) const;

 private:
  /// Pairs each member with its region.
  std::vector<Transfer> with_each_member(const Signature& signature,
                                         std::span<const Region> regions) const;

  std::vector<int> ranks_;
  int index_;
};

}  // namespace shardtensor::internal
