#pragma once

#include <cstdint>
#include <memory>
#include <vector>

#include "shardtensor/collectives/p2p/channel.h"
#include "shardtensor/collectives/process_group.h"

namespace shardtensor::internal {

/// The process group of the CPU backends. It consists of some ranks on a channel, and the history
/// of their operations.
class CpuGroup final : public ProcessGroup {
 public:
  /// `id` distinguishes the group from the channel's other groups. If `ranks` is empty, the group
  /// has all the channel's ranks.
  CpuGroup(std::shared_ptr<Channel> channel, uint64_t id, Seconds timeout,
           std::vector<int> ranks = {});

  Channel& channel() const { return *channel_; }
  Seconds timeout() const { return timeout_; }
  void set_timeout(Seconds timeout) { timeout_ = timeout; }
  std::unique_ptr<CpuGroup> cpu_subgroup(std::vector<int> ranks, uint64_t id) const;
  Device device() const override { return {}; }
  const Network& network() const override { return channel_->network(); }
  std::unique_ptr<ProcessGroup> subgroup(std::vector<int> ranks, uint64_t id) const override;
  SignedCall sign(const Signature& signature) override;
  Request start(const SignedCall& call, const P2POps& ops) override;
  /// This blocks until the collective is complete.
  Request start_native(const SignedCall& call, const NativeCollective& collective,
                       const P2POps& regions) override;
  void exchange(const SignedCall& call, const P2POps& ops) override;
  void wait(Request request) override { channel_->wait(request); }
  void note(const Signature& signature) override { sign(signature); }
  void reject(const Error& error) override { channel_->faults().reject(ranks(), error); }
  void skip(const char* operation) override { channel_->faults().skip(ranks(), operation); }

 private:
  std::shared_ptr<Channel> channel_;
  uint64_t id_;
  Seconds timeout_;
  uint64_t history_;
};

}  // namespace shardtensor::internal
