#pragma once

#include "tools/bench/simulation/product_problem.h"

namespace shardtensor::tools {

/// Multiplies some rows by a vector that the rank has in full, and so sends no message.
void multiply_by_hand(const ProductRows& rows, const double* x, double* y);

}  // namespace shardtensor::tools
