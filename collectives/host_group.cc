#include "shardtensor/collectives/host_group.h"

#include <numeric>
#include <utility>

#include "shardtensor/base/hash.h"

namespace shardtensor::internal {
namespace {

// A list of ranks on a channel, and the history of their operations.
class HostGroup final : public ProcessGroup {
 public:
  HostGroup(std::shared_ptr<Channel> channel, std::vector<int> ranks, uint64_t id, Seconds timeout)
      : ProcessGroup(std::move(ranks), channel->rank()),
        channel_(std::move(channel)),
        next_({.timeout = timeout, .group = id}),
        history_(id) {}

  Device device() const override { return {}; }

  std::unique_ptr<ProcessGroup> subgroup(std::vector<int> ranks, uint64_t id) const override {
    return std::make_unique<HostGroup>(channel_, std::move(ranks),
                                       Hash().add(next_.group).add(id).value(), next_.timeout);
  }

  Ticket start(const Signature& signature, const Batch& batch) override {
    Channel::Context context = next_;
    context.operation = signature.operation;
    context.is_metadata = signature.is_metadata;
    const Header header(signature, signature.is_among_some ? next_.group : history_);
    if (!signature.is_among_some) {
      history_ = header.hash();
      ++next_.position;
    }
    return channel_->start(context, header, batch);
  }

  void wait(Ticket ticket) override { channel_->wait(ticket); }

  void reject(const Error& error) override {
    if (next_.last_rejection == next_.position) return;
    // Histories stay equal only if every member comes by here.
    history_ = Hash().add(history_).value();
    next_.last_rejection = next_.position;
    channel_->announce_rejection(next_, ranks(), error);
  }

  void abort(const Error& error) override { channel_->abort(error); }

 private:
  std::shared_ptr<Channel> channel_;
  Channel::Context next_;
  uint64_t history_;
};

}  // namespace

std::unique_ptr<ProcessGroup> make_host_group(std::shared_ptr<Channel> channel, uint64_t id,
                                              Seconds timeout) {
  std::vector<int> ranks(channel->size());
  std::iota(ranks.begin(), ranks.end(), 0);
  return std::make_unique<HostGroup>(std::move(channel), std::move(ranks), id, timeout);
}

}  // namespace shardtensor::internal
