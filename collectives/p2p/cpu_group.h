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
  /// Acts as `note` does, for a call whose data a GPU carries. The call counts as an exchange
  /// between all members, so that rejections and consistency checks see it.
  void note_carried(const Signature& signature);

  Device device() const override { return {}; }
  std::unique_ptr<ProcessGroup> subgroup(std::vector<int> ranks, uint64_t id) const override;
  Request start(const Signature& signature, const P2POps& ops) override;
  void exchange(const Signature& signature, const P2POps& ops) override;
  void wait(Request request) override { channel_->wait(request); }
  void note(const Signature& signature) override { channel_->remember(next_header(signature)); }
  void reject(const Error& error) override { channel_->reject(ranks(), error); }
  void skip(const char* operation) override { channel_->skip(ranks(), operation); }

 private:
  Header next_header(const Signature& signature);

  std::shared_ptr<Channel> channel_;
  uint64_t id_;
  Seconds timeout_;
  uint64_t history_;
};

}  // namespace shardtensor::internal
