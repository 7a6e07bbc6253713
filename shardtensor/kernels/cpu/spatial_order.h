#pragma once

#include <cstdint>
#include <vector>

namespace shardtensor::internal::cpu {

/// Orders the rows along a Z-curve through their first three coordinates, with about eight to a
/// cell. Building and searching in that order keeps a million points in cache. With `joins_equals`,
/// equal rows follow each other, in their original order.
std::vector<int64_t> spatial_order(const double* rows, int64_t count, int64_t width, int64_t dims,
                                   bool joins_equals = false);

}  // namespace shardtensor::internal::cpu
