#pragma once

#include <memory>

#include "shardtensor/ops/sparse/pattern.h"

namespace shardtensor::internal {

/// Returns the product of a sparse matrix, or of its transpose, and the dense `x`. Both tensors
/// have one dtype that a `SparseBlock` takes. It runs inside an `OperatorCall`.
ShardTensor sparse_product(const std::shared_ptr<const SparsePattern>& pattern,
                           const ShardTensor& stored, const ShardTensor& x, bool is_transposed);

}  // namespace shardtensor::internal
