#include "shardtensor/ops/points/regions.h"

#include <algorithm>
#include <numeric>
#include <tuple>

namespace shardtensor::internal {
namespace {

// Points in one plane are ordered by their other coordinates, so that a cut can share them out.
bool is_before_along(int64_t dim, const double* a, const double* b, int64_t dims) {
  return a[dim] != b[dim] ? a[dim] < b[dim]
                          : std::lexicographical_compare(a, a + dims, b, b + dims);
}

}  // namespace

bool CloudRegions::Cut::is_above(const double* point) const {
  return !through.empty() && is_before_along(dim, point, through.data(), std::ssize(through));
}

CloudRegions::CloudRegions(const std::vector<double>& sample, int64_t dims, int64_t count)
    : dims_(dims), cuts_(count) {
  std::vector<const double*> points;
  for (size_t at = 0; at < sample.size(); at += dims) points.push_back(&sample[at]);
  bisect(points, 0, count);
}

// The dimension to cut is the one in which the middle half of the points is widest, since outliers
// would otherwise have a cluster cut into thin slabs.
void CloudRegions::bisect(std::span<const double*> points, int64_t begin, int64_t end) {
  if (end - begin == 1 || points.empty()) return;
  const int64_t count = std::ssize(points);
  const auto ranked = [&](int64_t dim, int64_t place) {
    std::ranges::nth_element(points, points.begin() + place, [&](const double* a, const double* b) {
      return is_before_along(dim, a, b, dims_);
    });
    return points[place];
  };
  const int64_t middle = std::midpoint(begin, end);
  Cut& cut = cuts_[middle];
  double widest = 0;
  for (int64_t dim = 0; dim < dims_; ++dim) {
    const double low = ranked(dim, count / 4)[dim];
    const double width = ranked(dim, count * 3 / 4)[dim] - low;
    if (width > widest) std::tie(widest, cut.dim) = std::pair(width, dim);
  }
  const int64_t below = count * (middle - begin) / (end - begin);
  const double* through = ranked(cut.dim, below);
  cut.through.assign(through, through + dims_);
  bisect(points.first(below), begin, middle);
  bisect(points.subspan(below), middle, end);
}

int64_t CloudRegions::region_of(const double* point) const {
  int64_t begin = 0;
  for (int64_t end = std::ssize(cuts_); end - begin > 1;) {
    const int64_t middle = std::midpoint(begin, end);
    (cuts_[middle].is_above(point) ? end : begin) = middle;
  }
  return begin;
}

}  // namespace shardtensor::internal
