#pragma once

#include <cmath>

#include "shardtensor/base/host_device.h"
#include "shardtensor/kernels/portable/compact_args.h"

namespace shardtensor::internal {

/// Returns whether the shorter way between two coordinates leads across the end of their period.
SHARDTENSOR_FN inline bool is_nearer_across(double a, double b, double period) {
  return period - std::abs(a - b) < std::abs(a - b);
}

/// Every search adds in this order, so that ties do not depend on who finds them. `periods` may be
/// null.
SHARDTENSOR_FN inline double squared_distance(const double* a, const double* b, int64_t dims,
                                              const double* periods) {
  double sum = 0;
  for (int64_t dim = 0; dim < dims; ++dim) {
    double gap = std::abs(a[dim] - b[dim]);
    if (periods != nullptr && is_nearer_across(a[dim], b[dim], periods[dim]))
      gap = periods[dim] - gap;
    sum += gap * gap;
  }
  return sum;
}

SHARDTENSOR_FN inline void search_item(const CompactArgs<Search>& args, int64_t item) {
  const Search& search = args.operation;
  const double* query = args.array<double>(Search::kQueries) + item * (search.dims + 1);
  auto* starts = args.array<int64_t>(Search::kStarts);
  const bool only_counts = args.data[Search::kFound] == nullptr;
  Neighbor* found = only_counts ? nullptr : args.array<Neighbor>(Search::kFound) + starts[item];
  int64_t count = 0;
  for (int64_t point = 0; point < search.points; ++point) {
    const Neighbor next = {
        squared_distance(query, args.array<double>(Search::kPoints) + point * search.dims,
                         search.dims, args.array<double>(Search::kPeriods)),
        point};
    if (next.squared > query[search.dims]) continue;
    if (only_counts) {
      if (++count == search.most) break;
    } else if (count < search.most || next < found[count - 1]) {
      int64_t place = count < search.most ? count++ : count - 1;
      for (; place > 0 && next < found[place - 1]; --place) found[place] = found[place - 1];
      found[place] = next;
    }
  }
  if (only_counts) starts[item] = count;
}

}  // namespace shardtensor::internal
