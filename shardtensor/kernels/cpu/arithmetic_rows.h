#pragma once

#include <cstdint>

#include "shardtensor/base/strided/walk.h"
#include "shardtensor/kernels/portable/function.h"

namespace shardtensor::internal {

/// A rows loop works as a dense loop does, on several rows. The `operands` are the results and then
/// the function's own operands. It uses only their `data` and `row_step`.
using RowsLoop = void (*)(int64_t rows, int64_t columns, const Tile::Operand* operands);

/// As a `number`, this says that no operand is one.
inline constexpr int kNoNumber = -1;

/// Returns the loop for a sum, difference, product or quotient of float32 or float64, and null for
/// anything else. The function's operand of index `number` has one element in each row.
RowsLoop arithmetic_rows_loop(Function function, DType dtype, int number);

}  // namespace shardtensor::internal
