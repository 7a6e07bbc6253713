#pragma once

#include <array>

#include "shardtensor/base/strided/loop_nest.h"
#include "shardtensor/base/strided/walk.h"
#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal::cpu {

/// This struct locates the lines of a transform's output, which is operand 0, and of its input.
struct Lines {
  Lines(const Tensor& out, const Tensor& in, int dim) : operands{out.region(), in.region()} {
    for (int operand = 0; operand < 2; ++operand) {
      steps[operand] = operands[operand].strides[dim];
      operands[operand].shape[dim] = 1;
    }
    nest = loop_nest(operands, 0);
    if (nest.count == 0) nest.loops[nest.count++] = {1, {}};
  }

  int64_t count() const { return operands[0].shape.numel(); }
  /// Returns the number of lines in the innermost loop, which are evenly spaced.
  int64_t run() const { return nest.loops[0].extent; }

  /// Returns an operand's lines from line `index` to the end of the innermost loop.
  Tile::Operand at(int operand, int64_t index) const {
    std::byte* data = operands[operand].data;
    for (int depth = 0; depth < nest.count; index /= nest.loops[depth++].extent) {
      data += index % nest.loops[depth].extent * nest.loops[depth].steps[operand];
    }
    return {data, nest.loops[0].steps[operand], steps[operand]};
  }

  std::array<Region, 2> operands;
  std::array<int64_t, 2> steps = {};
  LoopNest<> nest;
};

}  // namespace shardtensor::internal::cpu
