#pragma once

#include <cstdint>
#include <vector>

namespace shardtensor::tools {

/// This is the exchange of unstructured ghosts that an expert writes, among ranks in a ring. Each
/// rank has ghosts of the next. A row has 1 or 3 numbers.
class GhostsByHand {
 public:
  /// `wanted` counts from the first row of the next rank. Collective over MPI_COMM_WORLD.
  GhostsByHand(const std::vector<int>& wanted, int width);

  void gather(const double* owned, double* ghosts);
  void scatter_add(const double* ghosts, double* owned);

 private:
  int width_;
  int next_ = 0;
  int previous_ = 0;
  std::vector<int> served_;
  std::vector<double> buffer_;
};

}  // namespace shardtensor::tools
