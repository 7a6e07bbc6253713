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

/// Ranks that communicate, over untyped, strided regions on the group's device.
///
/// Every member makes the same calls in the same order, with one thread at a time. Peers and roots
/// are world ranks; a span has one region per member, in the order of `ranks()`. Regions may be
/// uneven or empty, and no input overlaps an output.
///
/// Completion is ordered, not necessarily synchronous: once a call or `wait` returns, work that the
/// caller issues next on the device sees the result. On the CPU that means it is done; a
/// stream-ordered backend need only have enqueued it. A backend supplies `start` and `wait`, and
/// overrides those collectives that it has faster forms of.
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
  /// This rank's place in `ranks()`, and its world rank.
  int index() const { return index_; }
  int rank() const { return ranks_[index_]; }

  virtual Device device() const = 0;
  /// The same ranks, for regions on the CPU.
  virtual ProcessGroup& on_host() { return *this; }
  /// Whether the backend has collectives of its own for even blocks of `dtype`, under `op` if they
  /// reduce.
  virtual bool is_native(DType /*dtype*/, std::optional<ReduceOp> /*op*/) const { return false; }

  /// A group of some members, this rank among them. Does not communicate. `id` tells it from this
  /// group's other subgroups.
  virtual std::unique_ptr<ProcessGroup> subgroup(std::vector<int> ranks, uint64_t id) const = 0;

  /// Begins a batch without waiting for any peer. Its memory is in use until `wait` returns.
  virtual Request start(const Signature& signature, const P2POps& ops) = 0;
  /// Completes a batch and all that began before it, so ranks may wait in any order.
  virtual void wait(Request request) = 0;

  virtual void exchange(const Signature& signature, const P2POps& ops) {
    wait(start(signature, ops));
  }

  /// Throws if work that has been waited for has failed since, as it can on a stream.
  virtual void check(const char* /*operation*/) {}

  /// Puts in the group's history a call that all members make but that another group carries, so
  /// that the next exchange shows if one skipped it.
  virtual void note(const Signature& signature) = 0;

  /// Says that this rank is throwing `error` from a call that others may get through. Unless every
  /// member does so at the same point, the group fails when another next deals with this rank.
  virtual void reject(const Error& error) = 0;
  /// Likewise, with no message, for an error that all members have most likely met.
  virtual void skip(const char* operation) = 0;

  // Each collective adds its dtype, reduction and root to the caller's signature. All ranks get
  // the same bits from a reduction, which takes the members in order unless it is native.

  virtual void barrier(Signature signature);
  virtual void broadcast(Signature signature, int root, const Region& data);
  virtual void all_reduce(Signature signature, ReduceOp op, const Region& input,
                          const Region& output);
  /// Member i gets the reduction of everyone's `inputs[i]`.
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
  /// One transfer per member.
  std::vector<Transfer> with_each_member(const Signature& signature,
                                         std::span<const Region> regions) const;

  std::vector<int> ranks_;
  int index_;
};

}  // namespace shardtensor::internal
