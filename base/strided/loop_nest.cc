#include "shardtensor/base/strided/loop_nest.h"

#include <algorithm>

namespace shardtensor::internal {
namespace {

// `stride_of(operand, dim)` gives the strides. Loops are sorted, and then merged with their inner
// neighbours where every operand allows it.
template <int kOperands, typename StrideOf>
LoopNest<kOperands> build_nest(const Shape& shape, int leader, StrideOf stride_of) {
  LoopNest<kOperands> nest;
  Loop<kOperands>* loops = nest.loops;
  int count = 0;
  for (int dim = shape.size() - 1; dim >= 0; --dim) {
    if (shape[dim] == 1) continue;
    const int64_t leading = std::abs(stride_of(leader, dim));
    int slot = count++;
    for (; slot > 0 && std::abs(loops[slot - 1].steps[leader]) > leading; --slot)
      loops[slot] = loops[slot - 1];
    loops[slot].extent = shape[dim];
    for (int operand = 0; operand < kOperands; ++operand)
      loops[slot].steps[operand] = stride_of(operand, dim);
  }

  nest.count = std::min(count, 1);
  for (int next = 1; next < count; ++next) {
    Loop<kOperands>& inner = loops[nest.count - 1];
    bool continues = true;
    for (int operand = 0; operand < kOperands; ++operand)
      continues = continues && loops[next].steps[operand] == inner.extent * inner.steps[operand];
    if (continues) {
      inner.extent *= loops[next].extent;
    } else {
      loops[nest.count++] = loops[next];
    }
  }
  return nest;
}

}  // namespace

LoopNest<> loop_nest(std::span<const Region> operands, int leader) {
  return build_nest<kMaxLoopOperands>(operands[0].shape, leader, [&](int operand, int dim) {
    return operand < std::ssize(operands) ? operands[operand].strides[dim] : 0;
  });
}

LoopNest<2> loop_nest(const Region& to, const Region& from) {
  return build_nest<2>(
      to.shape, 0, [&](int operand, int dim) { return (operand == 0 ? to : from).strides[dim]; });
}

}  // namespace shardtensor::internal
