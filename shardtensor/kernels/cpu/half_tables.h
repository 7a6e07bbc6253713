#pragma once

#include <cstddef>
#include <cstdint>

#include "shardtensor/kernels/portable/function.h"

namespace shardtensor::internal::cpu {

/// Returns whether to look up `count` results of `function` for 16-bit floats, instead of computing
/// them. Both ways give the same bits.
bool is_worth_a_table(Function function, int64_t count);

/// Sets each result to the function of its operand, from a table of all 65,536 values of `dtype`.
/// The first use of a function makes its table, which takes 128 KiB and is kept.
void look_up_halves(Function function, DType dtype, int64_t count, void* results,
                    const void* operands);

}  // namespace shardtensor::internal::cpu
