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
        id_(id),
        timeout_(timeout),
        history_(id) {}

  Device device() const override { return {}; }

  std::unique_ptr<ProcessGroup> subgroup(std::vector<int> ranks, uint64_t id) const override {
    return std::make_unique<HostGroup>(channel_, std::move(ranks), Hash().add(id_).add(id).value(),
                                       timeout_);
  }

  Ticket start(const Signature& signature, const Batch& batch) override {
    const Header header(signature, signature.is_among_some ? id_ : history_);
    if (!signature.is_among_some) history_ = header.hash();
    return channel_->start({signature.operation, timeout_, signature.is_metadata}, header, batch);
  }

  void wait(Ticket ticket) override { channel_->wait(ticket); }

  void reject(const Error& error) override { channel_->reject(ranks(), &error); }

  void abort(const Error& error) override { channel_->abort(error); }

 private:
  std::shared_ptr<Channel> channel_;
  uint64_t id_;
  Seconds timeout_;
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
