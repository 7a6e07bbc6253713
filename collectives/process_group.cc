// This file composes the collectives of point-to-point exchanges.

#include "shardtensor/collectives/process_group.h"

#include <algorithm>
#include <utility>

#include "shardtensor/base/memory/storage.h"
#include "shardtensor/base/strided/combine.h"
#include "shardtensor/base/strided/copy.h"
#include "shardtensor/base/util/fail.h"
#include "shardtensor/base/util/hash.h"

namespace shardtensor::internal {
namespace {

// Barrier, broadcast and all-gather reach this many times more ranks with each round, so a small
// group takes one round and a large one has few peers per rank.
constexpr int64_t kRadix = 8;

// Up to this many bytes over all members, it is quicker for every rank to reduce all the inputs
// itself.
constexpr int64_t kSmallReduction = 64 << 10;

}  // namespace

ProcessGroup::ProcessGroup(std::vector<int> ranks, int own_rank)
    : ranks_(std::move(ranks)),
      index_(static_cast<int>(std::ranges::find(ranks_, own_rank) - ranks_.begin())) {}

int ProcessGroup::index_of_root(const Signature& signature) const {
  const auto found = std::ranges::find(ranks_, signature.root);
  if (found == ranks_.end()) {
    fail_argument("%s: the root, rank %d, is not in the group; choose one of its %d members",
                  signature.operation, signature.root, size());
  }
  return static_cast<int>(found - ranks_.begin());
}

std::vector<Transfer> ProcessGroup::with_each_member(const Signature& signature,
                                                     std::span<const Region> regions) const {
  if (regions.size() != ranks_.size()) {
    fail_argument("%s: got %d regions for %d members; pass one each", signature.operation,
                  regions.size(), size());
  }
  std::vector<Transfer> transfers;
  transfers.reserve(regions.size());
  for (int member = 0; member < size(); ++member) {
    transfers.push_back({ranks_[member], regions[member]});
  }
  return transfers;
}

void ProcessGroup::barrier(Signature signature) {
  const Region nothing = compact_region(nullptr, DType::kUInt8, {0});
  for (int64_t reach = 1; reach < size(); reach *= kRadix) {
    P2POps ops;
    for (int64_t hop = reach; hop < reach * kRadix && hop < size(); hop += reach) {
      ops.sends.push_back({ranks_[(index_ + hop) % size()], nothing});
      ops.receives.push_back({ranks_[(index_ - hop + size()) % size()], nothing});
    }
    exchange(signature, ops);
  }
}

void ProcessGroup::broadcast(Signature signature, int root, const Region& data) {
  signature.dtype = signature.dtype.value_or(data.dtype);
  signature.root = root;
  const int first = index_of_root(signature);
  const int64_t place = (index_ - first + size()) % size();
  const auto rank_at = [&](int64_t other) { return ranks_[(first + other) % size()]; };
  for (int64_t holders = 1; holders < size(); holders *= kRadix) {
    const int64_t reached = std::min<int64_t>(holders * kRadix, size());
    P2POps ops;
    if (place < holders) {
      for (int64_t other = place + holders; other < reached; other += holders) {
        ops.sends.push_back({rank_at(other), data});
      }
    } else if (place < reached) {
      ops.receives.push_back({rank_at(place % holders), data});
    }
    exchange(signature, ops);
  }
}

void ProcessGroup::all_reduce(Signature signature, ReduceOp op, const Region& input,
                              const Region& output) {
  signature.reduction = op;
  signature.specs.add({.shape = static_cast<uint32_t>(Hash().add_all(input.shape).value())});
  std::vector<Region> inputs;
  if (input.shape.numel() <= 1 || input.bytes() <= kSmallReduction / size()) {
    const auto gathered = std::make_shared<Storage>(input.bytes() * size(), device());
    for (int member = 0; member < size(); ++member) {
      inputs.push_back(compact_region(gathered->data() + member * input.bytes(), input.dtype,
                                      input.shape, device()));
      inputs.back().storage = gathered.get();
    }
    all_gather(signature, input, inputs);
    copy(output, inputs[0]);
    for (int member = 1; member < size(); ++member) combine(op, output, inputs[member]);
    return;
  }
  const int dim = dim_to_split(input.shape, size());
  std::vector<Region> outputs;
  for (int member = 0; member < size(); ++member) {
    const Box share = part_of(whole(input.shape), dim, size(), member);
    inputs.push_back(input.subregion(share));
    outputs.push_back(output.subregion(share));
  }
  reduce_scatter(signature, op, inputs, outputs[index_]);
  all_gather(signature, outputs[index_], outputs);
}

void ProcessGroup::reduce_scatter(Signature signature, ReduceOp op, std::span<const Region> inputs,
                                  const Region& output) {
  signature.dtype = signature.dtype.value_or(output.dtype);
  signature.reduction = op;
  P2POps ops = {with_each_member(signature, inputs), {{ranks_[0], output}}};
  for (int member = 1; member < size(); ++member) {
    ops.receives.push_back({ranks_[member], output, op});
  }
  exchange(signature, ops);
}

// This is Bruck's algorithm. Before each round, a rank has the blocks of `held` consecutive
// members, starting with itself. It then receives the following runs of blocks, each from the rank
// that the run starts with.
void ProcessGroup::all_gather(Signature signature, const Region& input,
                              std::span<const Region> outputs) {
  signature.dtype = signature.dtype.value_or(input.dtype);
  const std::vector<Transfer> blocks = with_each_member(signature, outputs);
  const auto block_at = [&](int64_t distance) -> const Transfer& {
    return blocks[(index_ + distance + size()) % size()];
  };
  if (input.data != outputs[index_].data) copy(outputs[index_], input);
  for (int64_t held = 1; held < size(); held *= kRadix) {
    P2POps ops;
    for (int64_t hop = held; hop < held * kRadix && hop < size(); hop += held) {
      for (int64_t block = 0; block < std::min(held, size() - hop); ++block) {
        ops.sends.push_back({block_at(-hop).peer, block_at(block).region});
        ops.receives.push_back({block_at(hop).peer, block_at(hop + block).region});
      }
    }
    exchange(signature, ops);
  }
}

void ProcessGroup::gather(Signature signature, int root, const Region& input,
                          std::span<const Region> outputs) {
  signature.dtype = signature.dtype.value_or(input.dtype);
  signature.root = root;
  P2POps ops = {{{root, input}}, {}};
  if (index_of_root(signature) == index_) ops.receives = with_each_member(signature, outputs);
  exchange(signature, ops);
}

void ProcessGroup::scatter(Signature signature, int root, std::span<const Region> inputs,
                           const Region& output) {
  signature.dtype = signature.dtype.value_or(output.dtype);
  signature.root = root;
  P2POps ops = {{}, {{root, output}}};
  if (index_of_root(signature) == index_) ops.sends = with_each_member(signature, inputs);
  exchange(signature, ops);
}

void ProcessGroup::all_to_all(Signature signature, std::span<const Region> inputs,
                              std::span<const Region> outputs) {
  const P2POps ops = {with_each_member(signature, inputs), with_each_member(signature, outputs)};
  signature.dtype = signature.dtype.value_or(outputs[index_].dtype);
  exchange(signature, ops);
}

}  // namespace shardtensor::internal
