#include "shardtensor/ops/attention/ring_schedule.h"

#include <algorithm>
#include <array>
#include <optional>

#include "shardtensor/base/strided/combine.h"
#include "shardtensor/collectives/executor/executor.h"
#include "shardtensor/core/operator_call.h"
#include "shardtensor/kernels/tiles.h"
#include "shardtensor/mesh/layout.h"
#include "shardtensor/planner/routes/ring_plan.h"
#include "shardtensor/tensor/restride.h"

namespace shardtensor::internal {
namespace {

// A rank holds up to three blocks at once, so they are a small part of its own keys, unless that
// makes them too small to be worth a message.
constexpr int64_t kMostBlocksPerPiece = 16;
constexpr int64_t kLeastCpuBlockBytes = 1 << 19;
constexpr int64_t kLeastGpuBlockBytes = 1 << 25;

// Blocks travel in compact buffers, in which each key is followed by its value.
struct Packing {
  Tensor room_for(const Box& box) const {
    return Tensor::empty(with_dim(box.shape, box.shape.size(), width + value_width), dtype, device);
  }
  Tensor keys_in(const Tensor& buffers) const { return buffers.slice(-1, 0, width); }
  Tensor values_in(const Tensor& buffers) const {
    return buffers.slice(-1, width, width + value_width);
  }

  static Tensor rows_of(const Tensor& part, const Box& box) {
    const int last = box.shape.size();
    return part.slice(
        {with_dim(box.offset, last, 0), with_dim(box.shape, last, part.shape()[last])});
  }

  Tensor packed(const RingAttentionSchedule::KeyBlock& own, const Box& box) const {
    Tensor buffers = room_for(box);
    keys_in(buffers).copy_from(rows_of(own.keys, box));
    values_in(buffers).copy_from(rows_of(own.values, box));
    return buffers;
  }

  void add_gradients(const RingAttentionSchedule::KeyBlock& own, const Box& box,
                     const Tensor& buffers) const {
    combine(ReduceOp::kSum, rows_of(own.key_gradient, box).region(), keys_in(buffers).region());
    combine(ReduceOp::kSum, rows_of(own.value_gradient, box).region(), values_in(buffers).region());
  }

  int64_t width;
  int64_t value_width;
  DType dtype;
  Device device;
};

}  // namespace

RingAttentionSchedule::RingAttentionSchedule(ShardSpec queries, ShardSpec keys, bool is_causal)
    : queries_(std::move(queries)),
      keys_(std::move(keys)),
      is_causal_(is_causal),
      dim_(keys_.shape().size() - 2) {}

// All ranks take the same number of turns, so these make up the largest part that any has.
std::vector<Box> RingAttentionSchedule::chunks_for(int64_t bytes_per_key) const {
  Shape largest;
  for (int dim = 0; dim <= dim_; ++dim)
    largest.push_back(std::ranges::max(keys_.layout().piece_lengths(dim)));
  const int64_t least = keys_.mesh().device().is_cpu() ? kLeastCpuBlockBytes : kLeastGpuBlockBytes;
  const int64_t most = std::max(least / std::max<int64_t>(bytes_per_key, 1),
                                ceil_div(largest.numel(), kMostBlocksPerPiece));
  std::vector<Box> chunks;
  for_each_tile_of(whole(largest), run_within(largest, most),
                   [&](const Box& chunk) { chunks.push_back(chunk); });
  return chunks;
}

void RingAttentionSchedule::visit(KeyBlock own, absl::FunctionRef<void(const KeyBlock&)> fn) const {
  const MeshState& mesh = keys_.mesh().state();
  const int64_t steps = keys_.layout().pieces(dim_) - 1;
  if (steps > 0) permit_communication([] { return "pass keys and values round the ranks"; });
  if (!mesh.coordinate) return;
  own.box = whole(without_dim(own.keys.shape(), dim_ + 1));
  own.box.offset[dim_] = keys_.local_box().offset[dim_];
  const Packing packing = {own.keys.shape()[dim_ + 1], own.values.shape()[dim_ + 1],
                           own.keys.dtype(), mesh.device};
  const std::vector<Box> chunks =
      chunks_for((packing.width + packing.value_width) * item_size(packing.dtype));
  const int64_t turns = steps * std::ssize(chunks);
  const auto plan_of = [&](int64_t turn) {
    return plan_ring_turn(queries_.layout(), keys_.layout(), is_causal_,
                          packing.width + packing.value_width, *mesh.coordinate,
                          1 + turn / std::ssize(chunks), chunks[turn % std::ssize(chunks)]);
  };
  Signature signature = {
      .operation = operation(),
      .dtype = packing.dtype,
      .specs = Fingerprint(queries_.layout().fingerprint()).add(keys_.layout().fingerprint())};
  signature.specs.whole += is_causal_ ? 1 : 0;

  // While it works on one turn's block, the next one's comes and the last one's gradients leave.
  Tensor current;
  Tensor last_gradients;
  for (int64_t turn = -1; turn <= turns; ++turn) {
    Tensor sent;
    Tensor next;
    Tensor gradients;
    Tensor returned;
    Box returned_box;
    // The keys and the gradients each have a plan to themselves, and so travel with no packing.
    std::optional<PendingPlan> fetching;
    std::optional<PendingPlan> returning;
    if (turn + 1 < turns) {
      const RingPlan ahead = plan_of(turn + 1);
      sent = packing.packed(own, ahead.outgoing);
      next = packing.room_for(ahead.incoming);
      fetching.emplace(*mesh.members, signature, ahead.plan,
                       std::array{sent.region(), next.region()});
    }
    if (turn > 0 && own.key_gradient.defined()) {
      const RingPlan behind = plan_of(turn - 1);
      returned_box = behind.outgoing;
      returned = packing.room_for(returned_box);
      const Region outgoing = last_gradients.defined() ? last_gradients.region() : Region();
      returning.emplace(*mesh.members, signature, behind.plan.reversed(),
                        std::array{returned.region(), outgoing});
    }
    if (turn < 0 && !own.box.empty()) fn(own);
    if (current.numel() != 0) {
      const RingPlan now = plan_of(turn);
      KeyBlock block = {now.incoming, packing.keys_in(current), packing.values_in(current)};
      block.box.offset[dim_] = now.first_incoming_key;
      if (own.key_gradient.defined()) {
        gradients = Tensor::zeros(current.shape(), packing.dtype, packing.device);
        block.key_gradient = packing.keys_in(gradients);
        block.value_gradient = packing.values_in(gradients);
      }
      fn(block);
    }
    if (fetching) fetching->wait();
    if (returning) returning->wait();
    if (returned.numel() != 0) packing.add_gradients(own, returned_box, returned);
    current = next;
    last_gradients = gradients;
  }
}

}  // namespace shardtensor::internal
