#pragma once

#include <shardtensor/shardtensor.h>

#include <vector>

namespace shardtensor::test {

/// One expression over the tensors a, b and c, for NumPy and for us.
struct OperatorRow {
  /// The cases to make of it: NumPy's codes, with "+" between those of inputs that differ.
  const char* dtypes;
  /// Calls of the methods of `Inputs` in numpy_reference.py.
  const char* inputs;
  const char* numpy;
  ShardTensor (*ours)(const ShardTensor& a, const ShardTensor& b, const ShardTensor& c);
};

extern const std::vector<OperatorRow> kOperatorTable;

/// Made by numpy_reference.py. Each has a row's number, the dtypes, whether the values are small
/// and coarse, the number of inputs, and then tensors: the result, weights for a loss, the result's
/// tangent, and for the inputs their values, the loss's gradients, their tangents, and the Hessian
/// of the squared distance from the weights times those tangents.
extern const std::vector<const char*> kNumpyCases;

}  // namespace shardtensor::test
