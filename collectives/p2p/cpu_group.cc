#include "shardtensor/collectives/p2p/cpu_group.h"

#include <numeric>
#include <utility>

#include "shardtensor/base/util/hash.h"
#include "shardtensor/base/util/thread_context.h"

namespace shardtensor::internal {
namespace {

std::vector<int> all_ranks(int size) {
  std::vector<int> ranks(size);
  std::iota(ranks.begin(), ranks.end(), 0);
  return ranks;
}

}  // namespace

CpuGroup::CpuGroup(std::shared_ptr<Channel> channel, uint64_t id, Seconds timeout,
                   std::vector<int> ranks)
    : ProcessGroup(ranks.empty() ? all_ranks(channel->size()) : std::move(ranks), channel->rank()),
      channel_(std::move(channel)),
      id_(id),
      timeout_(timeout),
      history_(Hash().add(id).value()) {}

std::unique_ptr<ProcessGroup> CpuGroup::subgroup(std::vector<int> ranks, uint64_t id) const {
  return cpu_subgroup(std::move(ranks), id);
}

void CpuGroup::note_carried(const Signature& signature) {
  channel_->finish_other_channels();
  channel_->count_streams_with(ranks());
  note(signature);
}

std::unique_ptr<CpuGroup> CpuGroup::cpu_subgroup(std::vector<int> ranks, uint64_t id) const {
  return std::make_unique<CpuGroup>(channel_, Hash().add(id_).add(id).value(), timeout_,
                                    std::move(ranks));
}

ProcessGroup::Request CpuGroup::start(const Signature& signature, const P2POps& ops) {
  return channel_->start({signature.operation, timeout_, signature.is_metadata},
                         next_header(signature), ops);
}

void CpuGroup::exchange(const Signature& signature, const P2POps& ops) {
  channel_->wait(channel_->start(
      {signature.operation, timeout_, signature.is_metadata, /*waits_at_once=*/true},
      next_header(signature), ops));
}

Header CpuGroup::next_header(const Signature& signature) {
  // Ranks outside a mesh may skip its operators, so only the mesh's own group compares lineages.
  const ThreadContext& context = thread_context;
  const bool has_lineage =
      context.lineage_group != nullptr && &context.lineage_group->on_cpu() == this;
  const Header header(signature, signature.is_among_some ? id_ : history_,
                      has_lineage ? context.lineage : 0);
  if (!signature.is_among_some) history_ = header.hash();
  return header;
}

}  // namespace shardtensor::internal
