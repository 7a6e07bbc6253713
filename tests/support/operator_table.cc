// The rows are in operator_rows/. numpy_reference.py reads them too, so each stays on one line.

#include "tests/support/operator_table.h"

#include <cmath>

namespace shardtensor::test {
namespace {

namespace st = shardtensor;
using st::arange;

ShardTensor changed(const ShardTensor& x, const std::function<void(const ShardTensor&)>& change) {
  ShardTensor copy = clone(x);
  change(copy);
  return copy;
}

// Each row times the one `distance` before it, through the ghost cells.
ShardTensor shifted_product(const ShardTensor& x, int64_t distance, const Edge& edge) {
  const auto product = [=](const std::vector<ShardTensor>& parts) {
    return slice(parts[0], 0, 0, -distance) * slice(parts[0], 0, distance, kEnd);
  };
  const ShardTensor field = with_halo(x, {.width = {{distance, 0}, 0}, .boundary = {edge, edge}});
  return local_map(product, {field}, {.with_halo = true});
}

}  // namespace

#define OURS(...)                                                                  \
  []([[maybe_unused]] const ShardTensor& a, [[maybe_unused]] const ShardTensor& b, \
     [[maybe_unused]] const ShardTensor& c) { return __VA_ARGS__; }

const std::vector<OperatorRow> kOperatorTable = {
#include "tests/support/operator_rows/array_api.inc"
#include "tests/support/operator_rows/creation.inc"
#include "tests/support/operator_rows/elementwise.inc"
#include "tests/support/operator_rows/fft.inc"
#include "tests/support/operator_rows/indexing.inc"
#include "tests/support/operator_rows/linalg.inc"
#include "tests/support/operator_rows/lookups.inc"
#include "tests/support/operator_rows/moves.inc"
#include "tests/support/operator_rows/ordering.inc"
#include "tests/support/operator_rows/reductions.inc"
#include "tests/support/operator_rows/shapes.inc"
};

}  // namespace shardtensor::test
