#pragma once

// This file declares what the operators on points share. All of it runs inside an `OperatorCall`.

#include <vector>

#include "shardtensor/collectives/process_group.h"
#include "shardtensor/ops/arguments.h"

namespace shardtensor::internal {

/// Returns the spec under which each rank has whole points. Axes that shard the last dimension, of
/// coordinates, shard the first instead.
ShardSpec whole_points_spec(const ShardTensor& points);

/// Returns the values as a compact tensor on the CPU. It copies only if it has to.
Tensor compact_on_cpu(const Tensor& values, DType dtype);

/// Throws on all ranks of `group` unless the coordinates of each `what` are within `limit` of 0.
/// The group includes the mesh's members, and is null on a rank that takes no part.
void check_coordinates(const char* what, const ShardTensor& points, double limit,
                       ProcessGroup* group);

/// Returns an entry for each coordinate, given an option that has that many, or one for all, or
/// none.
template <typename T>
std::vector<T> per_coordinate(const char* name, const std::vector<T>& given, int64_t dims,
                              T otherwise) {
  if (given.size() <= 1) return std::vector<T>(dims, given.empty() ? otherwise : T(given[0]));
  if (std::ssize(given) != dims)
    throw_invalid_argument("%s has %d entries; give one for each of the %d coordinates, or one",
                           name, given.size(), dims);
  return given;
}

}  // namespace shardtensor::internal
