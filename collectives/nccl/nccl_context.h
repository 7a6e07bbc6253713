#pragma once

#include <map>
#include <memory>
#include <optional>
#include <vector>

#include "shardtensor/collectives/nccl/communicators.h"
#include "shardtensor/collectives/p2p/host_group.h"

namespace shardtensor::internal {

/// What the NCCL groups of one rank and GPU share. Beside the communicators it has a CPU channel of
/// its own, for shapes, signatures and word of failures; the two fail together.
class NcclContext : public std::enable_shared_from_this<NcclContext> {
 public:
  /// Collective over the world's `control`. It makes no CUDA call.
  NcclContext(ProcessGroup& control, const char* operation, std::shared_ptr<Channel> channel,
              std::optional<int> gpu);

  /// Until `open`, the GPU that this rank would try.
  Device device() const { return device_; }
  /// Whether SHARDTENSOR_CHECK is set on any rank.
  bool checks_signatures() const { return checks_signatures_; }

  /// Takes the GPU, if that has not happened. Throws `kUnavailable`, saying why, if it cannot.
  void open(const char* operation);

  /// The communicator of `group`, which is on this fabric's channel. Collective the first time.
  ncclComm* communicator(const char* operation, HostGroup& group);
  /// See `Communicators::enqueue`.
  cuda::Event enqueue(Communicators::Call call, ncclComm* communicator,
                      absl::FunctionRef<void(Stream)> issue);

  /// The one group of these ranks that belongs to no mesh.
  std::shared_ptr<HostGroup> host_group_of(const std::vector<int>& ranks, Seconds timeout);

  /// Throws in the name of `operation` if this rank or, as far as is known, any other has failed.
  void check(const char* operation);
  /// Likewise, but only for a failure of the GPU's work that nothing has thrown yet.
  void check_unreported(const char* operation);
  /// Fails the fabric on every rank, for the exception being handled, and throws that.
  [[noreturn]] void fail_with_current_error(const char* operation);
  /// Ends the GPU's work, at once if this or another rank has failed. Later calls throw, but the
  /// device can be read again.
  void close(bool has_failed = false);

 private:
  void guard_device();

  std::shared_ptr<Channel> channel_;
  Device device_;
  bool is_chosen_;
  bool checks_signatures_ = false;
  bool has_joined_ = false;
  std::unique_ptr<Communicators> communicators_;
  std::shared_ptr<const cuda::Sentinel> sentinel_;
  std::map<std::vector<int>, std::shared_ptr<HostGroup>> host_groups_;
};

}  // namespace shardtensor::internal
