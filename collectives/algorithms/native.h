#pragma once

// This file says which collectives MPI and NCCL get right, and describes calls to them.

#include <optional>
#include <utility>

#include "shardtensor/collectives/algorithms/schedule.h"

namespace shardtensor::internal {

/// In a packed block of several cells, each starts at a multiple of this many bytes.
inline constexpr int64_t kPackedCellAlignment = 16;

/// Returns the dtype and operation with which NCCL gives our result for a reduction, if there are
/// any. NCCL has no bool, 16-bit integers or complex numbers, and its minimum and maximum drop NaN.
std::optional<std::pair<DType, ReduceOp>> nccl_form(DType dtype, ReduceOp op);

/// Returns the dtype in which MPI_SUM gives our result for a reduction, if there is one. Open MPI
/// saturates sums of 8 and 16 bits, has no halves, and drops NaN from a minimum or maximum.
std::optional<DType> mpi_form(DType dtype, ReduceOp op);

/// Describes a collective plan as one call of a library.
NativeCollective describe_native_call(const Schedule& schedule, const CommPlan& plan);

}  // namespace shardtensor::internal
