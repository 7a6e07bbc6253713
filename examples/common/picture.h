#pragma once

#include <string>

#include "shardtensor/core/shard_tensor.h"

namespace examples {

/// Writes a 2-D float64 field as a PNG, from black at its lowest finite value through red to pale
/// yellow at its highest. Values that are not finite are green.
void save_png(const std::string& path, const shardtensor::Tensor& field);

/// Has rank 0 write `field` to the .npy file at `path`, and `picture` to a PNG beside that.
/// Collective over the world.
void save_with_picture(const std::string& path, const shardtensor::ShardTensor& field,
                       const shardtensor::ShardTensor& picture);

}  // namespace examples
