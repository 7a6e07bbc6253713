#pragma once

// These operators are collective, and have PyTorch's meanings. `x` is [batch, channels, 1 to 3
// dimensions of space], and may lack the batch. Ranks exchange only the cells where windows cross
// their cuts.

#include "shardtensor/mesh/halo_options.h"
#include "shardtensor/ops/operand.h"

namespace shardtensor {

/// Each list has an entry for each dimension of space, or one for all.
struct ConvOptions {
  /// The default stride is 1.
  Shape stride = {};
  /// The default padding is 0. An entry is a number or `{before, after}`.
  PerDimension<int64_t> padding = {};
  /// The default dilation is 1.
  Shape dilation = {};
  int64_t groups = 1;
  /// The edge says what fills the padding: `Constant(value)`, `Periodic()`, `Reflect()` or
  /// `ReplicateEdge()`.
  Edge edge = {};
};

/// Returns the cross-correlation with a `weight` of [output channels, input channels / groups,
/// taps...]. An output goes to the rank that has the centre of its window.
ShardTensor conv(const Operand& x, const Operand& weight, const ConvOptions& options = {});
/// `bias` is [output channels], or an undefined `ShardTensor` for none.
ShardTensor conv(const Operand& x, const Operand& weight, const Operand& bias,
                 const ConvOptions& options = {});

struct ConvTransposeOptions {
  Shape stride = {};
  PerDimension<int64_t> padding = {};
  Shape dilation = {};
  int64_t groups = 1;
  /// Outputs that fall in the padding are dropped at a constant edge, which has to be 0. At
  /// another, they are added to the cells that the padding repeats.
  Edge edge = {};
  /// This is added to the result's extents. It is less than the stride or the dilation.
  Shape output_padding = {};
};

/// Computes the adjoint of `conv`, so `weight` is [input channels, output channels / groups,
/// taps...].
ShardTensor conv_transpose(const Operand& x, const Operand& weight,
                           const ConvTransposeOptions& options = {});
ShardTensor conv_transpose(const Operand& x, const Operand& weight, const Operand& bias,
                           const ConvTransposeOptions& options = {});

}  // namespace shardtensor
