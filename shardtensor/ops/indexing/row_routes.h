#pragma once

#include <optional>
#include <vector>

#include "shardtensor/ops/indexing/peers.h"

namespace shardtensor::internal {

/// Which rows ranks ask of each other along some axes of a mesh. Finding that out is collective,
/// and then serves to fetch the rows or to add to them any number of times.
class RowRoutes {
 public:
  /// A rank's place among the holders, and a row of its part.
  struct Address {
    int64_t holder;
    int64_t row;
  };

  /// The holders are the ranks along `axes` from this one, in row-major order.
  RowRoutes(const DeviceMesh& mesh, const std::vector<int>& axes,
            const std::vector<Address>& wanted, const Fingerprint& specs);

  /// Sets row i of `out` to the i-th wanted row. `held` is this rank's part.
  void fetch(const Tensor& out, const Tensor& held, int dim) const;
  /// The adjoint: adds row i of `updates` to the i-th wanted row of `held`, which is 0 so far. If
  /// `held` is of a narrower dtype, each row's sum is rounded once.
  void sum_into(const Tensor& held, const Tensor& updates, int dim) const;

 private:
  /// Rows in order of their ranks: those of holder h are from `starts[h]` on.
  struct Listing {
    std::vector<int64_t> rows;
    Starts starts;
  };

  std::optional<Peers> holders_;  // Unless this rank is the only one.
  Listing asked_;
  Listing served_;
  /// For each wanted row, its place in `asked_` or, if this rank is the only holder, in its part.
  std::vector<int64_t> places_;
};

}  // namespace shardtensor::internal
