#pragma once

#include <string>

#include "shardtensor/tensor/tensor.h"

namespace examples {

/// Writes a 2-D float64 field as a PNG, from black at its lowest finite value through red to pale
/// yellow at its highest. Values that are not finite are green.
void save_png(const std::string& path, const shardtensor::Tensor& field);

}  // namespace examples
