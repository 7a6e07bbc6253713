#include "shardtensor/collectives/nccl/nccl_group.h"

#include <algorithm>
#include <deque>
#include <unordered_map>
#include <utility>

#include "shardtensor/base/util/lru_cache.h"
#include "shardtensor/collectives/algorithms/native.h"
#include "shardtensor/collectives/executor/group_collectives.h"
#include "shardtensor/collectives/nccl/packed_messages.h"
#include "shardtensor/collectives/p2p/contiguous_blocks.h"

namespace shardtensor::internal {
namespace {

using NcclCall = cuda::Nccl::Collective;

NcclCall::Kind nccl_kind_of(Pattern pattern) {
  switch (pattern) {
    case Pattern::kAllGather:
      return NcclCall::Kind::kAllGather;
    case Pattern::kReduceScatter:
      return NcclCall::Kind::kReduceScatter;
    case Pattern::kAllReduce:
      return NcclCall::Kind::kAllReduce;
    default:
      return NcclCall::Kind::kBroadcast;
  }
}

// A broadcast works in place, in whichever buffer the rank has. What is not reduced moves as bytes.
NcclCall nccl_call_for(const NativeCollective& collective, const P2POps& regions,
                       const ContiguousBlocks& input, const ContiguousBlocks& output) {
  NcclCall call = {.kind = nccl_kind_of(collective.pattern),
                   .input = (regions.sends.empty() ? output : input).data(),
                   .output = (regions.receives.empty() ? input : output).data(),
                   .count = collective.block_bytes,
                   .root = collective.root};
  if (collective.pattern == Pattern::kAllReduce || collective.pattern == Pattern::kReduceScatter) {
    std::tie(call.dtype, call.op) = *nccl_form(regions.sends[0].region.dtype, collective.op);
    call.count /= item_size(call.dtype);
  }
  return call;
}

// Packing and unpacking run on the current stream, and NCCL's work on the context's stream. So what
// the caller enqueues between `start` and `wait` overlaps the transfer.
class NcclGroup final : public ProcessGroup {
 public:
  NcclGroup(std::shared_ptr<NcclContext> nccl_context, std::shared_ptr<CpuGroup> cpu_group)
      : ProcessGroup(cpu_group->participants()),
        context_(std::move(nccl_context)),
        cpu_group_(std::move(cpu_group)),
        calls_(cpu_group_->channel().link_state().gpu_calls.count_for(ranks())) {}

  Device device() const override { return context_->device(); }
  const Network& network() const override { return context_->network(); }
  ProcessGroup& on_cpu() override { return *cpu_group_; }

  std::unique_ptr<ProcessGroup> subgroup(std::vector<int> ranks, uint64_t id) const override {
    return make_nccl_group(context_, cpu_group_->cpu_subgroup(std::move(ranks), id));
  }

  // NCCL cannot tell that ranks make different calls. A barrier on the CPU can, and its round trip
  // is worth the cost once after an error that may have struck this rank alone.
  SignedCall sign(const Signature& signature) override {
    const bool may_have_diverged = std::exchange(resets_at_rejection_, {}) == error_count_resets();
    try {
      if (may_have_diverged || context_->checks_signatures()) barrier(*cpu_group_, signature);
    } catch (const Error&) {
      context_->fail_with_current_error(signature.operation);
    }
    if (communicator_ == nullptr)
      communicator_ = context_->communicator(signature.operation, *cpu_group_);
    cpu_group_->channel().finish_other_channels();
    ++calls_;
    const SignedCall call = cpu_group_->sign(signature);
    context_->check(signature.operation);
    return call;
  }

  Request start(const SignedCall& call, const P2POps& ops) override {
    try {
      Pending pending = {.operation = call.operation};
      const PackedMessages& packed = pending.messages.emplace(ops, rank(), device());
      pending.traffic = packed.traffic();
      std::vector<cuda::Nccl::Message> messages;
      auto peers = std::make_shared<std::vector<int>>();
      for (const bool is_send : {true, false}) {
        for (const auto& [peer, data, bytes] : is_send ? packed.outgoing() : packed.incoming()) {
          messages.push_back({place_of(peer), is_send, data, bytes});
          peers->push_back(peer);
        }
      }
      if (!messages.empty()) {
        pending.done =
            context_->enqueue({call.operation, cpu_group_->timeout(), std::move(peers)},
                              communicator_, [&](Stream stream) {
                                cuda::driver().nccl().exchange(communicator_, messages, stream);
                              });
      }
      pending_.push_back(std::move(pending));
      pending_.back().messages->copy_own();
    } catch (const std::exception&) {
      context_->fail_with_current_error(call.operation);
    }
    return finished_ + pending_.size();
  }

  Request start_native(const SignedCall& call, const NativeCollective& collective,
                       const P2POps& regions) override {
    const Participants& participants = collective.participants;
    ncclComm* communicator = communicator_of(call.operation, participants);
    const auto blocks_if = [&](Pattern pattern) {
      return collective.pattern == pattern ? participants.size() : 1;
    };
    try {
      Pending pending = {.operation = call.operation, .traffic = collective.traffic};
      pending.input
          .emplace(regions.sends, blocks_if(Pattern::kReduceScatter), collective.block_bytes)
          .pack();
      pending.output.emplace(regions.receives, blocks_if(Pattern::kAllGather),
                             collective.block_bytes);
      const NcclCall nccl_call =
          nccl_call_for(collective, regions, *pending.input, *pending.output);
      pending.done = context_->enqueue(
          {call.operation, cpu_group_->timeout(), participants.ranks}, communicator,
          [&](Stream stream) { cuda::driver().nccl().run(communicator, nccl_call, stream); });
      pending_.push_back(std::move(pending));
    } catch (const std::exception&) {
      context_->fail_with_current_error(call.operation);
    }
    return finished_ + pending_.size();
  }

  void wait(Request request) override {
    while (finished_ < request) {
      Pending pending = std::move(pending_.front());
      pending_.pop_front();
      ++finished_;
      try {
        if (pending.done) pending.done->block_stream(current_stream(device()));
        pending.messages ? pending.messages->unpack() : pending.output->unpack();
      } catch (const std::exception&) {
        context_->fail_with_current_error(pending.operation);
      }
      cpu_group_->channel().rank_state().traffic += pending.traffic;
    }
  }

  void check(const char* operation) override { context_->check(operation); }
  void note(const Signature& signature) override { cpu_group_->note(signature); }

  void reject(const Error& error) override {
    cpu_group_->reject(error);
    resets_at_rejection_ = error_count_resets();
  }

  void skip(const char* operation) override {
    cpu_group_->skip(operation);
    resets_at_rejection_ = error_count_resets();
  }

 private:
  // A round has either `messages`, or the `input` and `output` of a collective.
  struct Pending {
    const char* operation;
    Traffic traffic = {};
    std::optional<PackedMessages> messages = {};
    std::optional<ContiguousBlocks> input = {};
    std::optional<ContiguousBlocks> output = {};
    std::optional<cuda::Event> done = {};
  };

  uint64_t error_count_resets() const {
    return cpu_group_->channel().faults().error_count_resets();
  }

  int place_of(int peer) {
    if (peer < size() && ranks()[peer] == peer) return peer;
    for (int place = static_cast<int>(places_.size()); place < size(); ++place)
      places_[ranks()[place]] = place;
    return places_.at(peer);
  }

  // A collective along some axes of a mesh needs a communicator of just its participants. They make
  // it the first time.
  ncclComm* communicator_of(const char* operation, const Participants& participants) {
    return communicators_.get(participants.ranks, [&] {
      return context_->communicator(
          operation, *context_->cpu_group_of(*participants.ranks, cpu_group_->timeout()));
    });
  }

  std::shared_ptr<NcclContext> context_;
  std::shared_ptr<CpuGroup> cpu_group_;
  uint64_t& calls_;
  ncclComm* communicator_ = nullptr;
  LruCache<std::shared_ptr<const std::vector<int>>, ncclComm*> communicators_{16};
  std::unordered_map<int, int> places_;  // This is filled when it is first needed.
  std::deque<Pending> pending_;
  Request finished_ = 0;
  std::optional<uint64_t> resets_at_rejection_;
};

}  // namespace

std::unique_ptr<ProcessGroup> make_nccl_group(std::shared_ptr<NcclContext> nccl_context,
                                              std::shared_ptr<CpuGroup> cpu_group) {
  return std::make_unique<NcclGroup>(std::move(nccl_context), std::move(cpu_group));
}

}  // namespace shardtensor::internal
