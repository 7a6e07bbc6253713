#pragma once

#include <cstdint>
#include <span>
#include <vector>

namespace shardtensor::internal {

/// Cuts space into boxes that each hold about the same share of a sample of points, by recursive
/// coordinate bisection. The same sample gives the same regions on every rank.
class CloudRegions {
 public:
  /// The sample has `dims` coordinates for each point.
  CloudRegions(const std::vector<double>& sample, int64_t dims, int64_t count);

  int64_t region_of(const double* point) const;

 private:
  /// A cut is a plane across `dim` through a point of the sample.
  struct Cut {
    bool is_above(const double* point) const;

    int64_t dim = 0;
    std::vector<double> through;
  };

  void bisect(std::span<const double*> points, int64_t begin, int64_t end);

  int64_t dims_;
  /// Cut i is the one that separates region i from region i - 1.
  std::vector<Cut> cuts_;
};

}  // namespace shardtensor::internal
