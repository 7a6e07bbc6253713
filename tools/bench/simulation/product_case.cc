#include <shardtensor/shardtensor.h>

#include <cmath>

#include "tools/bench/runner/case.h"
#include "tools/bench/simulation/product_by_hand.h"

namespace shardtensor::tools {
namespace {

Times time_product(const ProductProblem& problem, const DeviceMesh& mesh, int rounds) {
  const ShardSpec spec(mesh, {problem.rows()}, {Shard(0)}, Cuts::balanced());
  const Box own = spec.local_box();
  ProductRows rows(problem, own.offset[0], own.shape[0]);
  const SparseMatrix matrix =
      SparseMatrix::from_local_csr(spec, borrow(rows.starts.data(), {rows.starts.size()}),
                                   borrow(rows.columns.data(), {rows.columns.size()}),
                                   borrow(rows.values.data(), {rows.values.size()}));
  const ShardTensor x =
      from_function<double>(spec, [](const Shape& i) { return product_operand(i[0]); });
  const std::vector<double> whole_x = x.full_tensor().to_vector<double>();
  std::vector<double> expected(own.shape[0]);
  ShardTensor y;
  const auto agree = [&] {
    return std::ranges::equal(y.local().to_vector<double>(), expected,
                              [](double a, double b) { return std::abs(a - b) < 1e-12; });
  };
  Times times = run_benchmark(
      {{kOurs, [&] { y = matmul(matrix, x); }, agree},
       {kPlainLoop, [&] { multiply_by_hand(rows, whole_x.data(), expected.data()); }, agree}},
      rounds, product_calls(problem));
  times[kChecksum] = norm(y).item<double>();
  return times;
}

std::vector<BenchCase> product_cases() {
  std::vector<BenchCase> cases;
  cases.reserve(kProductProblems.size());
  for (const ProductProblem& problem : kProductProblems)
    cases.push_back({problem.name, std::bind_front(time_product, problem)});
  return cases;
}

const RegisteredCases kProductCases(product_cases());

}  // namespace
}  // namespace shardtensor::tools
