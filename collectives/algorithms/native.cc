#include "shardtensor/collectives/algorithms/native.h"

#include <algorithm>

namespace shardtensor::internal {
namespace {

DType real_part_of(DType complex) {
  return complex == DType::kComplex64 ? DType::kFloat32 : DType::kFloat64;
}

}  // namespace

std::optional<std::pair<DType, ReduceOp>> nccl_form(DType dtype, ReduceOp op) {
  const bool is_extreme = op == ReduceOp::kMin || op == ReduceOp::kMax;
  switch (kind_of(dtype)) {
    case Kind::kBool:
      return {{DType::kUInt8,
               op == ReduceOp::kSum || op == ReduceOp::kMax ? ReduceOp::kMax : ReduceOp::kMin}};
    case Kind::kComplex:
      if (op != ReduceOp::kSum) return {};
      return {{real_part_of(dtype), op}};
    case Kind::kFloat:
      return is_extreme ? std::nullopt : std::optional(std::pair(dtype, op));
    default:
      return item_size(dtype) == 2 ? std::nullopt : std::optional(std::pair(dtype, op));
  }
}

std::optional<DType> mpi_form(DType dtype, ReduceOp op) {
  if (op != ReduceOp::kSum || item_size(dtype) < 4) return std::nullopt;
  if (kind_of(dtype) == Kind::kComplex) return real_part_of(dtype);
  if (kind_of(dtype) == Kind::kFloat) return dtype;
  // Unsigned sums wrap round, and have the same bits as signed ones.
  return item_size(dtype) == 4 ? DType::kUInt32 : DType::kUInt64;
}

NativeCollective describe_native_call(const Schedule& schedule, const CommPlan& plan) {
  const int64_t others = plan.participants.size() - 1;
  NativeCollective call = {plan.pattern, plan.op, plan.participants, plan.root, 0, {}};
  if (plan.pattern == Pattern::kBroadcast) {
    const bool is_root = plan.participants.index == plan.root;
    call.block_bytes = schedule.bytes_of((is_root ? plan.sends : plan.receives)[0].cells);
    call.traffic = is_root ? Traffic{call.block_bytes * others, 0} : Traffic{0, call.block_bytes};
    return call;
  }
  if (plan.pattern == Pattern::kAllReduce) {
    call.block_bytes = schedule.bytes_of(plan.sends[0].cells);
    const int64_t bytes = 2 * (call.block_bytes - call.block_bytes / (others + 1));
    call.traffic = {bytes, bytes};
    return call;
  }
  const bool gathers = plan.pattern == Pattern::kAllGather;
  const std::vector<Message>& all = gathers ? plan.receives : plan.sends;
  const size_t per_block = (gathers ? plan.sends : plan.receives).size();
  int64_t own = 0;
  int64_t rest = 0;
  for (int block = 0; block <= others; ++block) {
    int64_t packed = 0;
    for (const Message& part : std::span(all).subspan(block * per_block, per_block)) {
      const int64_t bytes = schedule.bytes_of(part.cells);
      packed += per_block > 1 ? round_up(bytes, kPackedCellAlignment) : bytes;
      (block == plan.participants.index ? own : rest) += bytes;
    }
    call.block_bytes = std::max(call.block_bytes, packed);
  }
  call.traffic = gathers ? Traffic{own * others, rest} : Traffic{rest, own * others};
  return call;
}

}  // namespace shardtensor::internal
