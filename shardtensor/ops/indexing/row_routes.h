#pragma once

#include <optional>
#include <vector>

#include "shardtensor/ops/indexing/peers.h"

namespace shardtensor::internal {

/// Records which rows ranks ask of each other along some axes of a mesh. Finding that out is
/// collective, and then serves to fetch the rows or to add to them any number of times.
class RowRoutes {
 public:
  /// The holders are the ranks along `axes` from this one, in row-major order.
  RowRoutes(const DeviceMesh& mesh, const std::vector<int>& axes,
            const std::vector<RowAddress>& wanted, const Fingerprint& specs);

  /// Sets row i of `out` to the i-th wanted row. `held` is this rank's part.
  void fetch(const Tensor& out, const Tensor& held, int dim) const;
  /// This is the adjoint. It adds row i of `updates` to the i-th wanted row of `held`, which is 0
  /// so far. If `held` is of a narrower dtype, each row's sum is rounded once.
  void sum_into(const Tensor& held, const Tensor& updates, int dim) const;

 private:
  std::optional<Peers> holders_;  // This is empty if the rank is the only holder.
  RowLists asked_;
  RowLists served_;
  /// For each wanted row, its place in `asked_` or, if this rank is the only holder, in its part.
  std::vector<int64_t> places_;
};

}  // namespace shardtensor::internal
