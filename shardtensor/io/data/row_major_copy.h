#pragma once

#include "shardtensor/io/data/fields.h"

namespace shardtensor::internal {

/// Returns a field that reads as `array` does. Its first read copies the whole array to a temporary
/// file in row-major order, and compares the array's checksum.
///
/// Each sample of a stack in Fortran order is spread over the whole stack. If that is compressed,
/// it would otherwise be inflated again for every sample.
Field with_row_major_copy(const Field& array);

}  // namespace shardtensor::internal
