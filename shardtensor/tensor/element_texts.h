#pragma once

#include <string>
#include <vector>

#include "shardtensor/tensor/tensor.h"

namespace shardtensor::internal {

/// Formats each element of a CPU tensor, in row-major order, as NumPy does. All the texts have one
/// width and one notation, which depend on all the values.
std::vector<std::string> element_texts(const Tensor& values, int precision, bool suppress_small);

}  // namespace shardtensor::internal
