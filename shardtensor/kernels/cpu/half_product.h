#pragma once

#include "shardtensor/kernels/portable/libraries.h"

namespace shardtensor::internal::cpu {

/// Does what `Algebra::multiply_halves` describes, with no float32 copy of a large factor.
void multiply_halves(const Algebra::Product& product);

/// Returns false, with nothing done, unless oneDNN has the processor's instructions for the dtype.
bool multiply_halves_by_onednn(const Algebra::Product& product);

}  // namespace shardtensor::internal::cpu
