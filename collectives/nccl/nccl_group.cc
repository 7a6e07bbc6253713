#include "shardtensor/collectives/nccl/nccl_group.h"

#include <algorithm>
#include <deque>
#include <utility>

#include "shardtensor/base/strided/assignments.h"
#include "shardtensor/base/util/hash.h"
#include "shardtensor/collectives/nccl/packed_messages.h"

namespace shardtensor::internal {
namespace {

using Collective = cuda::Nccl::Collective;

// Returns the dtype and operation with which NCCL gives our result for a reduction, if there are
// any. NCCL has no bool, 16-bit integers or complex numbers, and its minimum and maximum drop NaN.
std::optional<std::pair<DType, ReduceOp>> native_form(DType dtype, ReduceOp op) {
  const bool is_extreme = op == ReduceOp::kMin || op == ReduceOp::kMax;
  switch (kind_of(dtype)) {
    case Kind::kBool:
      return {{DType::kUInt8,
               op == ReduceOp::kSum || op == ReduceOp::kMax ? ReduceOp::kMax : ReduceOp::kMin}};
    case Kind::kComplex:
      if (op != ReduceOp::kSum) return {};
      return {{dtype == DType::kComplex64 ? DType::kFloat32 : DType::kFloat64, op}};
    case Kind::kFloat:
      return is_extreme ? std::nullopt : std::optional(std::pair(dtype, op));
    default:
      return item_size(dtype) == 2 ? std::nullopt : std::optional(std::pair(dtype, op));
  }
}

bool are_even(std::span<const Region> blocks, int members) {
  return std::ssize(blocks) == members && blocks[0].bytes() > 0 &&
         std::ranges::count(blocks, blocks[0].bytes(), &Region::bytes) == members;
}

// Presents blocks of equal size as one buffer. That is their own memory if they are consecutive,
// and otherwise a copy.
class ContiguousBlocks {
 public:
  ContiguousBlocks(std::span<const Region> blocks, Device device) : blocks_(blocks) {
    std::byte* next = blocks[0].data;
    const bool is_direct = std::ranges::all_of(blocks, [&](const Region& block) {
      return block.is_compact() && block.data == std::exchange(next, block.data + block.bytes());
    });
    if (!is_direct) staging_.emplace(std::ssize(blocks) * blocks[0].bytes(), device);
  }

  std::byte* data() const { return staging_ ? staging_->data() : blocks_[0].data; }
  void pack() const { copy_blocks(/*is_packing=*/true); }
  void unpack() const { copy_blocks(/*is_packing=*/false); }

 private:
  void copy_blocks(bool is_packing) const {
    Assignments assignments;
    for (size_t index = 0; staging_ && index < blocks_.size(); ++index) {
      const Region& block = blocks_[index];
      const Region packed =
          compact_region(data() + index * block.bytes(), block.dtype, block.shape, block.device);
      is_packing ? assignments.assign(packed, block) : assignments.assign(block, packed);
    }
    assignments.finish();
  }

  std::span<const Region> blocks_;
  std::optional<Storage> staging_;
};

// Packing and unpacking run on the current stream, and NCCL's work on the context's stream. So what
// the caller enqueues between `start` and `wait` overlaps the transfer.
class NcclGroup final : public ProcessGroup {
 public:
  NcclGroup(std::shared_ptr<NcclContext> nccl_context, std::shared_ptr<CpuGroup> cpu_group)
      : ProcessGroup(cpu_group->ranks(), cpu_group->rank()),
        context_(std::move(nccl_context)),
        cpu_group_(std::move(cpu_group)) {}

  Device device() const override { return context_->device(); }
  ProcessGroup& on_cpu() override { return *cpu_group_; }
  bool is_native(DType dtype, std::optional<ReduceOp> op) const override {
    return !op || native_form(dtype, *op);
  }

  std::unique_ptr<ProcessGroup> subgroup(std::vector<int> ranks, uint64_t id) const override {
    return make_nccl_group(context_, cpu_group_->cpu_subgroup(std::move(ranks), id));
  }

  Request start(const Signature& signature, const P2POps& ops) override {
    ncclComm* communicator = begin(signature);
    try {
      Pending pending = {signature.operation, PackedMessages(ops, rank(), device())};
      std::vector<cuda::Nccl::Message> messages;
      std::vector<int> peers;
      for (const bool is_send : {true, false}) {
        for (const auto& [peer, data, bytes] :
             is_send ? pending.messages.outgoing() : pending.messages.incoming()) {
          messages.push_back({place_of(peer), is_send, data, bytes});
          peers.push_back(peer);
        }
      }
      if (!messages.empty()) {
        pending.done = context_->enqueue(
            {signature.operation, cpu_group_->timeout(), std::move(peers)}, communicator,
            [&](Stream stream) { cuda::driver().nccl().exchange(communicator, messages, stream); });
      }
      pending_.push_back(std::move(pending));
      pending_.back().messages.copy_own();
    } catch (const std::exception&) {
      context_->fail_with_current_error(signature.operation);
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
        pending.messages.unpack();
      } catch (const std::exception&) {
        context_->fail_with_current_error(pending.operation);
      }
      count(pending.messages.traffic());
    }
  }

  void check(const char* operation) override { context_->check(operation); }
  void note(const Signature& signature) override { cpu_group_->note(signature); }

  void reject(const Error& error) override {
    cpu_group_->reject(error);
    resets_at_rejection_ = cpu_group_->channel().error_count_resets();
  }

  void skip(const char* operation) override {
    cpu_group_->skip(operation);
    resets_at_rejection_ = cpu_group_->channel().error_count_resets();
  }

  void barrier(Signature signature) override {
    cuda::wait_for(signature.operation, current_stream(device()));
    cpu_group_->barrier(signature);
  }

  void broadcast(Signature signature, int root, const Region& data) override {
    signature.root = root;
    const int place = index_of_root(signature);
    if (data.bytes() == 0) return ProcessGroup::broadcast(signature, root, data);
    const std::span<const Region> block(&data, 1);
    const bool is_root = place == index();
    run_native(signature, {Collective::Kind::kBroadcast, {}, {}, data.bytes(), {}, {}, place}, {},
               is_root ? block : block.first(0), is_root ? block.first(0) : block);
    count(is_root ? Traffic{data.bytes() * (size() - 1), 0} : Traffic{0, data.bytes()});
  }

  void all_reduce(Signature signature, ReduceOp op, const Region& input,
                  const Region& output) override {
    if (input.bytes() == 0 || !is_native(input.dtype, op)) {
      return ProcessGroup::all_reduce(signature, op, input, output);
    }
    run_native(signature, {Collective::Kind::kAllReduce, {}, {}, input.bytes()}, op, {&input, 1},
               {&output, 1});
    const int64_t bytes = 2 * input.bytes() * (size() - 1) / size();
    count({bytes, bytes});
  }

  void reduce_scatter(Signature signature, ReduceOp op, std::span<const Region> inputs,
                      const Region& output) override {
    if (!are_even(inputs, size()) || !is_native(output.dtype, op)) {
      return ProcessGroup::reduce_scatter(signature, op, inputs, output);
    }
    run_native(signature, {Collective::Kind::kReduceScatter, {}, {}, output.bytes()}, op, inputs,
               {&output, 1});
    count({output.bytes() * (size() - 1), output.bytes() * (size() - 1)});
  }

  void all_gather(Signature signature, const Region& input,
                  std::span<const Region> outputs) override {
    if (!are_even(outputs, size())) return ProcessGroup::all_gather(signature, input, outputs);
    run_native(signature, {Collective::Kind::kAllGather, {}, {}, input.bytes()}, {}, {&input, 1},
               outputs);
    count({input.bytes() * (size() - 1), input.bytes() * (size() - 1)});
  }

 private:
  struct Pending {
    const char* operation;
    PackedMessages messages;
    std::optional<cuda::Event> done = {};
  };

  int place_of(int peer) const {
    if (peer < size() && ranks()[peer] == peer) return peer;
    return static_cast<int>(std::ranges::find(ranks(), peer) - ranks().begin());
  }

  void count(Traffic moved) { cpu_group_->channel().rank_state().traffic += moved; }

  // NCCL cannot tell that ranks make different calls. A barrier on the CPU can, and its round trip
  // is worth the cost once after an error that may have struck this rank alone.
  ncclComm* begin(const Signature& signature) {
    const bool may_have_diverged =
        std::exchange(resets_at_rejection_, {}) == cpu_group_->channel().error_count_resets();
    try {
      if (may_have_diverged || context_->checks_signatures()) cpu_group_->barrier(signature);
    } catch (const Error&) {
      context_->fail_with_current_error(signature.operation);
    }
    if (communicator_ == nullptr)
      communicator_ = context_->communicator(signature.operation, *cpu_group_);
    cpu_group_->note_carried(signature);
    context_->check(signature.operation);
    return communicator_;
  }

  // `collective.count` is in bytes. A broadcast works in place, in whichever of `inputs` and
  // `outputs` is given.
  void run_native(Signature signature, Collective collective, std::optional<ReduceOp> op,
                  std::span<const Region> inputs, std::span<const Region> outputs) {
    const DType dtype = (inputs.empty() ? outputs : inputs)[0].dtype;
    signature.dtype = signature.dtype.value_or(dtype);
    signature.reduction = op.value_or(signature.reduction);
    signature.specs.add({.shape = static_cast<uint32_t>(Hash().add(collective.count).value())});
    std::tie(collective.dtype, collective.op) =
        op ? *native_form(dtype, *op) : std::pair(DType::kUInt8, ReduceOp::kSum);
    collective.count /= item_size(collective.dtype);
    ncclComm* communicator = begin(signature);
    try {
      std::optional<ContiguousBlocks> input;
      std::optional<ContiguousBlocks> output;
      if (!inputs.empty()) input.emplace(inputs, device()).pack();
      if (!outputs.empty()) output.emplace(outputs, device());
      collective.input = (input ? input : output)->data();
      collective.output = (output ? output : input)->data();
      context_
          ->enqueue(
              {signature.operation, cpu_group_->timeout(), ranks()}, communicator,
              [&](Stream stream) { cuda::driver().nccl().run(communicator, collective, stream); })
          .block_stream(current_stream(device()));
      if (output) output->unpack();
    } catch (const std::exception&) {
      context_->fail_with_current_error(signature.operation);
    }
  }

  std::shared_ptr<NcclContext> context_;
  std::shared_ptr<CpuGroup> cpu_group_;
  ncclComm* communicator_ = nullptr;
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
